#include "plan/entries.h"

namespace torch_rnn {
namespace {

constexpr std::string_view kTransposed = ".T";

// As integers, so that NaN equals itself and 0 differs from -0.
Tensor bits_of(const Tensor& tensor) {
  const int64_t bytes = tensor.element_size();
  return tensor.view(bytes == 8 ? at::kLong : bytes == 4 ? at::kInt : bytes == 2 ? at::kShort : at::kChar);
}

bool have_same_bits(const Tensor& a, const Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() && bits_of(a[0]).equal(bits_of(b[0])) &&
         bits_of(a).equal(bits_of(b));
}

}  // namespace

void name_repeated_matrices(Entries& entries) {
  std::vector<std::pair<std::string, Tensor>> earlier;
  for (auto& [name, value] : entries) {
    if (!value.isTensor() || value.toTensor().dim() != 2 || value.toTensor().numel() == 0) continue;
    const Tensor matrix = value.toTensor();
    const auto same =
        std::ranges::find_if(earlier, [&](const auto& each) { return have_same_bits(each.second, matrix); });
    if (same != earlier.end()) {
      value = same->first;
      continue;
    }
    earlier.emplace_back(name, matrix);
    earlier.emplace_back(c10::str(name, kTransposed), matrix.t());
  }
}

std::string short_name(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

std::optional<at::ScalarType> dtype_named(std::string_view name) {
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kBool, at::kByte, at::kChar,
                                     at::kShort, at::kInt, at::kLong}) {
    if (short_name(dtype) == name) return dtype;
  }
  return {};
}

void EntryReader::require(bool holds, const std::string& name, std::string_view expected) {
  TORCH_CHECK_VALUE(holds, "Plan: the stored entry '", name, "' must be ", expected);
}

const c10::IValue& EntryReader::any(const std::string& name) {
  require(has(name), name, "present");
  read_.insert(name);
  return entries_.at(name);
}

bool EntryReader::flag(const std::string& name) {
  require(any(name).isBool(), name, "a bool");
  return any(name).toBool();
}

int64_t EntryReader::integer(const std::string& name) {
  require(any(name).isInt(), name, "an integer");
  return any(name).toInt();
}

std::vector<int64_t> EntryReader::integers(const std::string& name) {
  require(any(name).isIntList(), name, "a list of integers");
  return any(name).toIntVector();
}

const std::string& EntryReader::text(const std::string& name) {
  require(any(name).isString(), name, "a text");
  return any(name).toStringRef();
}

at::ScalarType EntryReader::dtype(const std::string& name) {
  const std::optional<at::ScalarType> found = dtype_named(text(name));
  require(found.has_value(), name, "the name of a dtype");
  return found.value_or(at::kFloat);
}

Tensor EntryReader::tensor(const std::string& name) {
  if (any(name).isTensor()) return any(name).toTensor();
  std::string other = any(name).isString() ? text(name) : "";
  const bool is_transposed = other.ends_with(kTransposed);
  if (is_transposed) other.resize(other.size() - kTransposed.size());
  require(has(other) && entries_.at(other).isTensor() && entries_.at(other).toTensor().dim() == 2, name,
          "a tensor, or the name of a matrix");
  const Tensor& matrix = entries_.at(other).toTensor();
  return is_transposed ? matrix.t().contiguous() : matrix;
}

Tensors EntryReader::tensors(const std::string& name) {
  Tensors found;
  for (std::string each; has(each = c10::str(name, ".", found.size()));) found.push_back(tensor(each));
  return found;
}

void EntryReader::finish() const {
  for (const auto& [name, value] : entries_) {
    TORCH_CHECK_VALUE(read_.contains(name), "Plan: this torch_rnn does not know the stored entry '", name,
                      "'; a newer one may");
  }
}

}  // namespace torch_rnn
