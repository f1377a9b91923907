#include "plan/entries.h"

namespace torch_rnn {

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

Tensors EntryReader::tensors(const std::string& name) {
  Tensors found;
  for (std::string each; has(each = c10::str(name, ".", found.size()));) {
    require(any(each).isTensor(), each, "a tensor of floats");
    found.push_back(any(each).toTensor());
  }
  return found;
}

void EntryReader::finish() const {
  for (const auto& [name, value] : entries_) {
    TORCH_CHECK_VALUE(read_.contains(name), "Plan: this torch_rnn does not know the stored entry '", name,
                      "'; a newer one may");
  }
}

}  // namespace torch_rnn
