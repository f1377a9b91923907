// The table of options for Python's modules.
#include "common/option_table.h"
#include "python/bindings.h"
#include "python/values.h"

namespace torch_rnn {
namespace {

py::object default_of(const Argument& argument) {
  const c10::IValue value = argument.get({});
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  // Interned, so that `changed_options` mostly knows a default by its address.
  if (value.isString()) return py::module_::import("sys").attr("intern")(value.toStringRef());
  return py::none();
}

// By name: the type as a schema spells it, and the default.
py::dict module_options() {
  py::dict options;
  for (const Argument& argument : argument_table()) {
    if (argument.has(kOfModules)) options[argument.name] = py::make_tuple(argument.type(), default_of(argument));
  }
  return options;
}

py::list option_names(const std::string& cell, bool single_step) {
  py::list names;
  for (const Argument& argument : argument_table()) {
    if (argument.has(kOfModules | (single_step ? kOfSteps : kOfLayers)) && argument.is_for(cell))
      names.append(argument.name);
  }
  return names;
}

}  // namespace

void bind_options(py::module_& module) {
  module.def("module_options", module_options);
  module.def("option_names", option_names);
  module.def_submodule("_testing").def("set_unknown_option", set_unknown_option, py::arg("present"));
}

}  // namespace torch_rnn
