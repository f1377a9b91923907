#include "plan/file.h"

#include <ATen/ops/empty.h>
#include <c10/util/error.h>
#include <c10/util/safe_numerics.h>
#include <caffe2/serialize/inline_container.h>

#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "plan/replace_file.h"

namespace torch_rnn {
namespace {

static_assert(std::endian::native == std::endian::little);

// As in PNG's, the first byte and the line ends show whether the file was treated as text.
constexpr std::string_view kMagic = "\x89PLAN\r\n\x1a", kZipMagic = "PK\x03\x04";
constexpr uint32_t kVersion = 1;
constexpr size_t kMostAxes = 8, kMostNameBytes = 200;

struct Header {
  std::array<char, kMagic.size()> magic;
  uint32_t version;
  uint32_t checksum;  // of all that follows the header
  uint64_t bytes;     // with the header
};

// zlib's CRC-32, eight bytes at a time.
uint32_t checksum_of(std::string_view bytes) {
  static constexpr auto kTables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t value = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; ++bit) value = (value >> 1) ^ ((value & 1) != 0 ? 0xedb88320 : 0);
        table[byte] = value;
      }
    }
    return tables;
  }();
  uint32_t sum = ~uint32_t{0};
  for (uint64_t word = 0; bytes.size() >= sizeof(word); bytes.remove_prefix(sizeof(word))) {
    std::memcpy(&word, bytes.data(), sizeof(word));
    word ^= std::exchange(sum, 0);
    for (int byte = 0; byte < 8; ++byte) sum ^= kTables[7 - byte][(word >> (8 * byte)) & 0xff];
  }
  for (const char byte : bytes) sum = (sum >> 8) ^ kTables[0][(sum ^ static_cast<uint8_t>(byte)) & 0xff];
  return ~sum;
}

std::string_view view_of(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

// `first` begins bytes that are `size` long in all.
Header checked_header(std::string_view first, uint64_t size) {
  TORCH_CHECK_VALUE(size > 0 && kMagic.starts_with(first.substr(0, kMagic.size())),
                    "Plan: this is no stored plan, since it does not begin as one");
  TORCH_CHECK_VALUE(size >= sizeof(Header), "Plan: the stored plan is cut short, at ", size, " bytes");
  Header header{};
  std::memcpy(&header, first.data(), sizeof(header));
  TORCH_CHECK_VALUE(header.version == kVersion, "Plan: the stored plan has format version ", header.version,
                    ", and this torch_rnn reads version ", kVersion);
  TORCH_CHECK_VALUE(header.bytes == size, "Plan: the stored plan is ", size < header.bytes ? "cut short" : "too long",
                    ": it has ", size, " bytes, and should have ", header.bytes);
  return header;
}

// Over a null base it only measures.
class Writer {
 public:
  explicit Writer(char* base) : base_(base) {}

  uint64_t write(const Entries& entries) && {
    for (const auto& [name, value] : entries) entry(name, value);
    return bytes_;
  }

 private:
  void entry(const std::string& name, const c10::IValue& value) {
    word(name);
    if (value.isString()) {
      array("text", {std::ssize(value.toStringRef())}, value.toStringRef());
    } else if (value.isTensor()) {
      const Tensor& tensor = value.toTensor();
      array(short_name(tensor.scalar_type()), tensor.sizes(), {});
      if (base_ != nullptr) std::ranges::copy(view_of(tensor.cpu().contiguous()), base_ + bytes_);
      bytes_ += tensor.nbytes();
    } else if (value.isIntList()) {
      array("int64", {std::ssize(value.toListRef())}, {});
      for (const int64_t each : value.toIntVector()) number(each);
    } else {
      array(value.isBool() ? "bool" : value.isInt() ? "int64" : "float64", {}, {});
      value.isBool() ? number(value.toBool()) : value.isInt() ? number(value.toInt()) : number(value.toDouble());
    }
  }

  void append(std::string_view values) {
    if (base_ != nullptr) std::ranges::copy(values, base_ + bytes_);
    bytes_ += values.size();
  }

  template <class Number>
  void number(Number value) {
    append({reinterpret_cast<const char*>(&value), sizeof(value)});
  }

  void word(std::string_view text) {
    number(static_cast<uint8_t>(text.size()));
    append(text);
  }

  void array(std::string_view type, at::IntArrayRef sizes, std::string_view values) {
    word(type);
    number(static_cast<uint8_t>(sizes.size()));
    for (const int64_t size : sizes) number(size);
    append(values);
  }

  char* base_;
  uint64_t bytes_ = 0;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  Entries read() && {
    Entries entries;
    while (!rest_.empty()) {
      const std::string name = word();
      require(entries.emplace(name, value(name)).second, "has two entries of one name");
    }
    return entries;
  }

 private:
  static void require(bool holds, const char* fault) { TORCH_CHECK_VALUE(holds, "Plan: the stored plan ", fault); }

  std::string_view take(uint64_t bytes) {
    require(bytes <= rest_.size(), "has an entry that goes past its end");
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }

  template <class Number>
  static Number number_in(std::string_view bytes) {
    Number value{};
    bytes.copy(reinterpret_cast<char*>(&value), sizeof(value));
    return value;
  }

  template <class Number>
  Number number() {
    return number_in<Number>(take(sizeof(Number)));
  }

  std::string word() {
    const std::string_view text = take(number<uint8_t>());
    require(
        text.size() <= kMostNameBytes && std::ranges::all_of(text, [](char each) { return each > ' ' && each <= '~'; }),
        "has a name that is not a word in ASCII");
    return std::string(text);
  }

  c10::IValue value(const std::string& name) {
    const std::string type = word();
    const std::optional<at::ScalarType> known = type == "text" ? at::kByte : dtype_named(type);
    const at::ScalarType dtype = known.value_or(at::kByte);
    std::vector<int64_t> sizes(number<uint8_t>());
    require(sizes.size() <= kMostAxes, "has an entry with too many axes");
    uint64_t bytes = c10::elementSize(dtype);
    for (int64_t& size : sizes) {
      size = number<int64_t>();
      require(size >= 0 && !c10::mul_overflows(bytes, static_cast<uint64_t>(size), &bytes), "has an impossible size");
    }
    const std::string_view values = take(bytes);
    if (type == "text") return std::string(values);
    if (sizes.empty() && dtype == at::kBool) return values.front() != 0;
    if (sizes.empty() && dtype == at::kLong) return number_in<int64_t>(values);
    if (sizes.empty() && dtype == at::kDouble) return number_in<double>(values);
    if (sizes.size() == 1 && dtype == at::kLong) {
      std::vector<int64_t> list(sizes.front());
      std::ranges::copy(values, reinterpret_cast<char*>(list.data()));
      return list;
    }
    TORCH_CHECK_VALUE(!sizes.empty() && (c10::isFloatingType(dtype) || dtype == at::kChar || dtype == at::kLong),
                      "Plan: this torch_rnn does not read the type ", type, " of the stored entry '", name,
                      "'; a newer one may");
    Tensor tensor = at::empty(sizes, dtype);
    std::ranges::copy(values, static_cast<char*>(tensor.mutable_data_ptr()));
    return tensor;
  }

  std::string_view rest_;
};

// The system would take what comes before a null byte for the whole path, which names another file.
void check_path(const std::string& path) {
  TORCH_CHECK_VALUE(path.find('\0') == std::string::npos, "Plan: path must not hold a null byte");
}

class File {
 public:
  explicit File(const std::string& path) : path_(path) {
    std::error_code error;
    size_ = std::filesystem::file_size(path, error);
    TORCH_CHECK(!error, "Plan: cannot read ", path, ": ", error.message());
    stream_.open(path, std::ios::binary);
    TORCH_CHECK(stream_.is_open(), "Plan: cannot read ", path, ": ", c10::utils::str_error(errno));
  }

  Tensor plan() {
    const auto [offset, size] = first_bytes(0, size_).starts_with(kZipMagic) ? place_in_archive() : Place{0, size_};
    checked_header(first_bytes(offset, size), size);
    Tensor bytes = at::empty({static_cast<int64_t>(size)}, at::kByte);
    read(offset, size, static_cast<char*>(bytes.mutable_data_ptr()));
    return bytes;
  }

 private:
  using Place = std::pair<uint64_t, uint64_t>;  // offset and size

  void read(uint64_t offset, uint64_t size, char* to) {
    stream_.seekg(static_cast<std::streamoff>(offset)).read(to, static_cast<std::streamsize>(size));
    TORCH_CHECK(stream_.good(), "Plan: cannot read all of ", path_);
  }

  std::string first_bytes(uint64_t offset, uint64_t size) {
    std::string bytes(std::min<uint64_t>(size, sizeof(Header)), '\0');
    read(offset, bytes.size(), bytes.data());
    return bytes;
  }

  // torch.save keeps each tensor's bytes as they are, so nothing needs to be unpickled.
  Place place_in_archive() {
    std::vector<Place> places;
    try {
      caffe2::serialize::PyTorchStreamReader archive(path_);
      for (const std::string& name : archive.getAllRecords())
        places.emplace_back(archive.getRecordOffset(name), archive.getRecordSize(name));
    } catch (const std::exception&) {
      C10_THROW_ERROR(ValueError, "Plan: " + path_ + " is cut short or damaged, or is no archive of torch.save");
    }
    std::erase_if(places, [&](const Place& place) {
      const auto [offset, size] = place;
      return offset > size_ || size > size_ - offset || !first_bytes(offset, size).starts_with(kMagic);
    });
    TORCH_CHECK_VALUE(places.size() == 1, "Plan: ", path_, " must hold one plan, as torch.save wrote it, and holds ",
                      places.size());
    return places.front();
  }

  const std::string& path_;
  uint64_t size_;
  std::ifstream stream_;
};

}  // namespace

Tensor encode(const Entries& entries) {
  const uint64_t size = sizeof(Header) + Writer(nullptr).write(entries);
  Tensor bytes = at::empty({static_cast<int64_t>(size)}, at::kByte);
  auto* const to = static_cast<char*>(bytes.mutable_data_ptr());
  Writer(to + sizeof(Header)).write(entries);
  Header header{{}, kVersion, checksum_of(view_of(bytes).substr(sizeof(Header))), size};
  std::ranges::copy(kMagic, header.magic.begin());
  std::memcpy(to, &header, sizeof(header));
  return bytes;
}

Entries decode(const Tensor& bytes) {
  TORCH_CHECK_VALUE(bytes.layout() == at::kStrided && bytes.scalar_type() == at::kByte && bytes.dim() == 1 &&
                        bytes.is_contiguous() && !bytes.is_meta(),
                    "Plan: a stored plan must be a contiguous uint8 vector with values, got ", bytes.scalar_type(),
                    " on ", bytes.device());
  const Tensor near = bytes.cpu();
  const Header header = checked_header(view_of(near), near.nbytes());
  const std::string_view body = view_of(near).substr(sizeof(Header));
  TORCH_CHECK_VALUE(checksum_of(body) == header.checksum,
                    "Plan: the stored plan has been altered or damaged, since its checksum does not match");
  return Reader(body).read();
}

void write_file(const std::string& path, const Tensor& bytes) {
  check_path(path);
  try {
    replace_file(path, view_of(bytes));
  } catch (const std::system_error& error) {
    TORCH_CHECK(false, "Plan: cannot write ", path, ": ", error.code().message());
  }
}

Tensor read_file(const std::string& path) {
  check_path(path);
  return File(path).plan();
}

}  // namespace torch_rnn
