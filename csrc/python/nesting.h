// Between Python's nested tuples, lists and dicts and a flat list of their tensors.
#pragma once

#include <span>

#include "plan/signature.h"
#include "python/values.h"

namespace torch_rnn {

// pybind11's own error would list signatures, and name no argument.
Tensor tensor_of(const char* title, const char* name, py::handle value);

// It is made from an example in which the class `torch.Tensor` stands for each tensor.
class Nesting {
 public:
  explicit Nesting(py::handle example, std::string path = "");

  // Appends the tensors of a value, or raises if it is nested otherwise. A list may stand for a tuple.
  void flatten(const char* title, const char* name, py::handle value, CallList<Tensor>& tensors) const;

  // The same as a list, which is `room` or the value's own tensor, since a second reference takes the GIL.
  at::TensorList tensors_in(const char* title, const char* name, py::handle value, CallList<Tensor>& room) const;

  // Moves its tensors from the front of `rest`.
  py::object filled(std::span<Tensor>& rest) const;

  // Of each tensor, such as "[0]['h']".
  void add_paths(std::vector<std::string>& paths) const;

 private:
  enum class Kind : uint8_t { kTensor, kConstant, kTuple, kNamedTuple, kList, kDict };

  [[noreturn]] void refuse(const char* title, const char* name, py::handle value) const;

  Kind kind_;
  py::object example_;
  std::string path_;
  std::vector<Nesting> items_;
  std::vector<py::object> keys_;  // of a dict
};

}  // namespace torch_rnn
