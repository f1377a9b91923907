#include "python/nesting.h"

namespace torch_rnn {

Tensor tensor_of(const char* title, const char* name, py::handle value) {
  TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), title, ": ", name, " must be a tensor, got ",
                   Py_TYPE(value.ptr())->tp_name);
  return THPVariable_Unpack(value.ptr());
}

// NOLINTBEGIN(misc-no-recursion): as deep as the example, which Python has walked
Nesting::Nesting(py::handle example, std::string path)
    : kind_(example.ptr() == THPVariableClass ? Kind::kTensor : Kind::kConstant),
      example_(py::reinterpret_borrow<py::object>(example)),
      path_(std::move(path)) {
  if (py::isinstance<py::dict>(example)) {
    kind_ = Kind::kDict;
    for (const py::handle key : example) {
      keys_.push_back(py::reinterpret_borrow<py::object>(key));
      items_.emplace_back(example[key], path_ + "[" + std::string(py::repr(key)) + "]");
    }
  } else if (is_list_or_tuple(example)) {
    kind_ = py::isinstance<py::list>(example) ? Kind::kList
            : py::hasattr(example, "_fields") ? Kind::kNamedTuple
                                              : Kind::kTuple;
    for (const py::handle item : example) items_.emplace_back(item, c10::str(path_, "[", items_.size(), "]"));
  }
}

void Nesting::refuse(const char* title, const char* name, py::handle value) const {
  const auto described = [](py::handle each) {
    if (py::isinstance<py::dict>(each))
      return "a dict with the keys " + std::string(py::repr(py::list(py::reinterpret_borrow<py::object>(each))));
    return is_list_or_tuple(each) ? c10::str("a tuple or a list of ", py::len(each)) : Py_TYPE(each.ptr())->tp_name;
  };
  const std::string expected = kind_ == Kind::kTensor     ? "a tensor"
                               : kind_ == Kind::kConstant ? std::string(py::repr(example_)) + ", as in the example"
                                                          : described(example_);
  const std::string got = kind_ == Kind::kTensor || THPVariable_Check(value.ptr()) ? Py_TYPE(value.ptr())->tp_name
                          : kind_ == Kind::kConstant                               ? std::string(py::repr(value))
                                                                                   : described(value);
  C10_THROW_ERROR(TypeError, c10::str(title, ": ", name, path_, " must be ", expected, ", got ", got));
}

void Nesting::flatten(const char* title, const char* name, py::handle value, CallList<Tensor>& tensors) const {
  const auto require = [&](bool holds) {
    if (!holds) refuse(title, name, value);
  };
  if (kind_ == Kind::kTensor) {
    require(THPVariable_Check(value.ptr()));
    tensors.push_back(THPVariable_Unpack(value.ptr()));
  } else if (kind_ == Kind::kConstant) {
    require(value.is(example_) || (Py_TYPE(value.ptr()) == Py_TYPE(example_.ptr()) && value.equal(example_)));
  } else if (kind_ == Kind::kDict) {
    require(py::isinstance<py::dict>(value) && py::len(value) == items_.size());
    for (size_t index = 0; index < items_.size(); ++index) {
      const auto item = py::reinterpret_borrow<py::object>(PyDict_GetItem(value.ptr(), keys_[index].ptr()));
      require(static_cast<bool>(item));
      items_[index].flatten(title, name, item, tensors);
    }
  } else {
    require(is_list_or_tuple(value) && py::len(value) == items_.size());
    const auto sequence = py::reinterpret_borrow<py::sequence>(value);
    for (size_t index = 0; index < items_.size(); ++index)
      items_[index].flatten(title, name, py::object(sequence[index]), tensors);
  }
}

at::TensorList Nesting::tensors_in(const char* title, const char* name, py::handle value,
                                   CallList<Tensor>& room) const {
  if (kind_ == Kind::kTensor && THPVariable_Check(value.ptr())) return {&THPVariable_Unpack(value.ptr()), 1};
  flatten(title, name, value, room);
  return room;
}

py::object Nesting::filled(std::span<Tensor>& rest) const {
  if (kind_ == Kind::kConstant) return example_;
  if (kind_ == Kind::kTensor) {
    PyObject* const wrapped = THPVariable_Wrap(std::move(rest.front()));
    if (wrapped == nullptr) throw py::error_already_set();
    rest = rest.subspan(1);
    return py::reinterpret_steal<py::object>(wrapped);
  }
  if (kind_ == Kind::kDict) {
    py::object dict = example_.attr("copy")();  // of its type, and in its order
    for (size_t index = 0; index < items_.size(); ++index) dict[keys_[index]] = items_[index].filled(rest);
    return dict;
  }
  const py::tuple items(items_.size());
  for (size_t index = 0; index < items_.size(); ++index) items[index] = items_[index].filled(rest);
  if (kind_ == Kind::kNamedTuple) return py::type::of(example_)(*items);
  return kind_ == Kind::kList ? py::object(py::list(items)) : py::object(items);
}

void Nesting::add_paths(std::vector<std::string>& paths) const {
  if (kind_ == Kind::kTensor) paths.push_back(path_);
  for (const Nesting& item : items_) item.add_paths(paths);
}
// NOLINTEND(misc-no-recursion)

}  // namespace torch_rnn
