#include "common/option_table.h"

#include <algorithm>
#include <unordered_map>

namespace torch_rnn {
namespace {

// Programs and exported models rely on the order. A new row goes last.
std::vector<Argument> declare_arguments() {
  constexpr unsigned kStackOption = kOfLayers | kOfEngines | kOfModules, kStepOption = kStackOption | kOfSteps;
  constexpr unsigned kPerCall = kOfLayers | kOfEngines, kRate = kOfLayers | kOfModules | kInTraining;
  const std::vector<std::string_view> classic{"lstm", "gru", "rnn", "indrnn"};
  return {
      {"input", &Call::input},
      {"hx", &Call::hx},
      {"weights", &Call::weights},
      {"cell", &Options::cell, kOfEngines},
      {"single_step", &Options::single_step},
      {"backend", &Options::backend, kStepOption},
      {"bias", &Options::bias, kStepOption},
      {"layer_norm", &Options::layer_norm, kStepOption, classic},
      {"activations", &Options::activations, kStepOption, classic},
      {"clip", &Options::clip, kStepOption, classic},
      {"lengths", &Call::lengths, kPerCall},
      {"mask", &Call::mask, kPerCall},
      {"reset", &Call::reset, kPerCall},
      {"batch_sizes", &Call::batch_sizes, kPerCall},
      {"sorted_indices", &Call::sorted_indices, kPerCall},
      {"dropout_mask", &Call::dropout_mask, kOfEngines},
      {"zoneout_mask", &Call::zoneout_mask, kPerCall},
      {"recurrent_mask", &Call::recurrent_mask, kOfEngines},
      {"num_layers", &Options::num_layers, kStackOption},
      {"bidirectional", &Options::bidirectional, kStackOption},
      {"reverse", &Options::reverse, kStackOption},
      {"batch_first", &Options::batch_first, kOfLayers | kOfModules},
      {"training", &Options::training, kOfLayers},
      {"dropout", &Options::dropout, kRate},
      {"zoneout", &Options::zoneout, kStackOption},
      {"weight_dropout", &Options::weight_dropout, kRate},
      {"recurrent_dropout", &Options::recurrent_dropout, kRate},
      {"return_output", &Options::return_output, kOfEngines},
      {"return_states", &Options::return_states, kPerCall},
      {"peephole", &Options::peephole, kStepOption, {"lstm"}},
      {"input_forget", &Options::input_forget, kStepOption, {"lstm"}},
      {"proj_size", &Options::proj_size, kStackOption, {"lstm"}},
      {"reset_after", &Options::reset_after, kStepOption, {"gru"}},
      {"nonlinearity", &Options::nonlinearity, kStepOption, {"rnn", "indrnn"}},
      {"recompute", &Options::recompute, kStackOption},
  };
}

struct Table {
  Table() : rows(declare_arguments()) {
    TORCH_INTERNAL_ASSERT(rows.size() < kMostArguments);
    rows.reserve(kMostArguments);
    for (const Argument& row : rows) {
      by_name.emplace(row.name, &row);
      if (!row.cells.empty()) of_some_cells.push_back(&row);
    }
  }

  std::vector<Argument> rows;
  std::unordered_map<std::string_view, const Argument*> by_name;
  std::vector<const Argument*> of_some_cells;
  const Call defaults{};
};

// Never destroyed, because other threads may still be in a call when the process exits.
Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

template <class AnyCall, class Type>
auto& value_of(AnyCall& call, Type Call::* field) {
  return call.*field;
}

template <class AnyCall, class Type>
auto& value_of(AnyCall& call, Type Options::* field) {
  return call.options.*field;
}

void assign(bool& field, const c10::IValue& value) { field = value.toBool(); }
void assign(int64_t& field, const c10::IValue& value) { field = value.toInt(); }
void assign(double& field, const c10::IValue& value) {
  field = value.isInt() ? static_cast<double>(value.toInt()) : value.toDouble();
}
void assign(std::optional<double>& field, const c10::IValue& value) { assign(field.emplace(), value); }
void assign(std::string& field, const c10::IValue& value) { field = value.toStringRef(); }
void assign(Tensor& field, const c10::IValue& value) { field = value.toTensor(); }
void assign(Tensors& field, const c10::IValue& value) { field = value.toTensorVector(); }

// False for a tensor, which is no part of the options.
bool differs(const Argument& argument, const Options& options, const Options& defaults) {
  return std::visit(
      [&](auto field) {
        if constexpr (requires { options.*field; }) {
          return options.*field != defaults.*field;
        } else {
          return false;
        }
      },
      argument.field);
}

[[noreturn]] void refuse(const Argument& argument, const Options& options) {
  std::string takers;
  for (const std::string_view cell : argument.cells) {
    Options taker;
    taker.cell = cell;
    takers.append(takers.empty() ? "the " : cell == argument.cells.back() ? " and the " : ", the ");
    takers.append(taker.title());
  }
  Call call;
  call.options = options;
  C10_THROW_ERROR(ValueError, c10::str(options.title(), ": ", argument.name, " is for ", takers, " only, got ",
                                       argument.get(call)));
}

}  // namespace

bool Argument::is_for(std::string_view cell) const { return cells.empty() || std::ranges::count(cells, cell) > 0; }

bool Argument::is_set(const Call& call) const {
  if (has(kInTraining) && !call.options.training) return false;
  if (const auto* tensor = std::get_if<Tensor Call::*>(&field)) return (call.**tensor).defined();
  return differs(*this, call.options, table().defaults.options);
}

c10::IValue Argument::get(const Call& call) const {
  if (const auto* tensor = std::get_if<Tensor Call::*>(&field)) return if_defined(call.**tensor);
  return std::visit([&](auto member) { return c10::IValue(value_of(call, member)); }, field);
}

void Argument::set(Call& call, const c10::IValue& value) const {
  if (!value.isNone()) std::visit([&](auto member) { assign(value_of(call, member), value); }, field);
}

const char* Argument::type() const {
  constexpr std::array kTypes{"bool", "int", "float", "float?", "str", "Tensor?", "Tensor[]"};
  static_assert(kTypes.size() == std::variant_size_v<decltype(field)>);
  return kTypes[field.index()];
}

std::string Argument::declaration() const {
  const c10::IValue usual = get(table().defaults);
  const char* quote = usual.isString() ? "'" : "";
  return c10::str(type(), " ", name, "=", quote, usual.isString() ? usual.toStringRef() : c10::str(usual), quote);
}

std::span<const Argument> argument_table() { return table().rows; }

const Argument* find_argument(std::string_view name) {
  const auto& by_name = table().by_name;
  const auto found = by_name.find(name);
  return found != by_name.end() ? found->second : nullptr;
}

void check_cell_takes_options(const Options& options) {
  const Table& all = table();
  for (const Argument* argument : all.of_some_cells) {
    if (differs(*argument, options, all.defaults.options) && !argument->is_for(options.cell))
      refuse(*argument, options);
  }
}

void set_unknown_option(bool present) {
  Table& all = table();
  all.rows.resize(all.by_name.size());
  if (present) all.rows.push_back({"unknown", &Options::bias, kOfEngines});
}

}  // namespace torch_rnn
