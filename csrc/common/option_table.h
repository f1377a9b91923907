// Every argument of the layers' operators, declared once. The schemas, the binding of arguments, the refusal of another
// cell's options, the routes, the tuner's key and Python's modules all derive from this table.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>
#include <string_view>
#include <variant>

#include "common/call.h"
#include "torch_rnn/api.h"

namespace torch_rnn {

// Where an argument is offered, and when it acts.
enum Trait : uint8_t {
  kOfSteps = 1 << 0,     // the cells' operators take it
  kOfLayers = 1 << 1,    // the layers' operators take it
  kOfEngines = 1 << 2,   // the fused operators take it
  kOfModules = 1 << 3,   // it is an attribute of the modules whose operator takes it
  kInTraining = 1 << 4,  // it has no effect unless `training` is set
};

struct TORCH_RNN_API Argument {
  const char* name;
  // The field gives the type, and its initial value is the default.
  std::variant<bool Options::*, int64_t Options::*, double Options::*, std::optional<double> Options::*,
               std::string Options::*, Tensor Call::*, Tensors Call::*>
      field;
  unsigned traits = 0;
  std::vector<std::string_view> cells{};  // those that take it; empty for every cell

  bool has(unsigned wanted) const { return (traits & wanted) == wanted; }
  bool is_for(std::string_view cell) const;

  // Whether it differs from its default, and has an effect in this call's mode.
  bool is_set(const Call& call) const;

  // None stands for an absent tensor or number, and setting it changes nothing.
  c10::IValue get(const Call& call) const;
  void set(Call& call, const c10::IValue& value) const;

  // As a schema spells them: "float?", and "float? clip=None".
  const char* type() const;
  std::string declaration() const;
};

constexpr size_t kMostArguments = 64;

// In the order of the public operators' schemas. The rows never move.
TORCH_RNN_API std::span<const Argument> argument_table();

// Null if there is none of this name.
const Argument* find_argument(std::string_view name);

// Raises for an option that is set although the cell does not take it.
void check_cell_takes_options(const Options& options);

// For tests, while no call runs: appends a row that no route has heard of, or removes it again. It is set whenever
// `bias` is.
TORCH_RNN_API void set_unknown_option(bool present);

}  // namespace torch_rnn
