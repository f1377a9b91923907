#include "cells/rules.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <limits>
#include <locale>
#include <sstream>

#include "cells/cells.h"

namespace torch_rnn {
namespace {

constexpr std::array<FunctionInfo, 11> kFunctions{{
    {"Sigmoid", Function::kSigmoid, 0, 0, 0},
    {"Tanh", Function::kTanh, 0, 0, 0},
    {"Relu", Function::kRelu, 0, 0, 0},
    {"Softsign", Function::kSoftsign, 0, 0, 0},
    {"Softplus", Function::kSoftplus, 0, 0, 0},
    {"Affine", Function::kAffine, 2, 1, 0},
    {"LeakyRelu", Function::kLeakyRelu, 1, 0.01, 0},
    {"ThresholdedRelu", Function::kThresholdedRelu, 1, 1, 0},
    {"ScaledTanh", Function::kScaledTanh, 2, 1, 1},
    {"HardSigmoid", Function::kHardSigmoid, 2, 0.2, 0.5},
    {"Elu", Function::kElu, 1, 1, 0},
}};

// Reads the text of `LayerOptions::activations`: names between commas, each with optional "(alpha, beta)".
class ActivationReader {
 public:
  ActivationReader(const LayerOptions& options, const char* title)
      : options_(options), title_(title), text_(options.activations) {
    text_.imbue(std::locale::classic());
  }

  std::vector<Activation<double>> read_all() {
    std::vector<Activation<double>> list{read_one()};
    while (take(',')) list.push_back(read_one());
    expect((text_ >> std::ws).eof());
    return list;
  }

 private:
  Activation<double> read_one() {
    std::string name;
    for (text_ >> std::ws; std::isalnum(text_.peek()) != 0 || text_.peek() == '_';) {
      name += static_cast<char>(text_.get());
    }
    const FunctionInfo& info = find_function(name, title_);
    Activation<double> activation{info.function, info.alpha, info.beta, 0};
    if (take('(')) {
      int given = 0;
      do {
        expect(static_cast<bool>(text_ >> (++given == 1 ? activation.alpha : activation.beta)));
      } while (take(','));
      expect(take(')'));
      TORCH_CHECK_VALUE(given <= info.parameters, title_, ": in activations, ", info.name, " takes at most ",
                        info.parameters, " of alpha and beta, got ", given);
    }
    return activation;
  }

  bool take(char wanted) { return (text_ >> std::ws).peek() == wanted && text_.get() == wanted; }

  void expect(bool holds) const {
    TORCH_CHECK_VALUE(holds, title_,
                      ": activations must be names with an optional finite alpha and beta, such as "
                      "'HardSigmoid(0.2, 0.5), Tanh', got '",
                      options_.activations, "'");
  }

  const LayerOptions& options_;
  const char* title_;
  std::istringstream text_;
};

}  // namespace

const FunctionInfo& find_function(std::string_view name, const char* title) {
  const auto same_letter = [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); };
  std::string known;
  for (const FunctionInfo& info : kFunctions) {
    if (std::ranges::equal(info.name, name, same_letter)) return info;
    known.append(known.empty() ? "" : ", ").append(info.name);
  }
  C10_THROW_ERROR(ValueError, c10::str(title, ": activations must be among ", known, ", got '", name, "'"));
}

CustomRules<double> rules_of(const LayerOptions& options, int64_t direction, const char* title) {
  CustomRules<double> rules{.gate = {Function::kSigmoid, 0, 0, 0},
                            .candidate = {options.nonlinearity == "relu" ? Function::kRelu : Function::kTanh, 0, 0, 0},
                            .squash = {Function::kTanh, 0, 0, 0},
                            .peephole = options.peephole,
                            .input_forget = options.input_forget};
  if (!options.activations.empty()) {
    const CellInfo& cell = find_cell(options.cell);
    if (title == nullptr) title = cell.title;
    std::vector<Activation<double>*> slots{&rules.candidate};
    if (cell.gates > 1) slots.insert(slots.begin(), &rules.gate);
    if (cell.states > 1) slots.push_back(&rules.squash);

    const auto list = ActivationReader(options, title).read_all();
    const bool one_set_each = options.bidirectional && list.size() == 2 * slots.size();
    TORCH_CHECK_VALUE(one_set_each || list.size() == slots.size(), title, ": activations must list ", slots.size(),
                      options.bidirectional ? " for both directions or as many for each" : "", ", got ", list.size());
    for (size_t index = 0; index < slots.size(); ++index) {
      *slots[index] = list[(one_set_each ? direction * slots.size() : 0) + index];
    }
  }
  // A bound must not round to 0, which stands for none.
  constexpr double kLeastClip = std::numeric_limits<float>::min();
  rules.gate.clip = rules.candidate.clip = options.clip ? std::max(*options.clip, kLeastClip) : 0;
  return rules;
}

std::vector<double> constants_of(const CustomRules<double>& rules) {
  std::vector<double> constants;
  for (const Activation<double>& each : {rules.gate, rules.candidate, rules.squash})
    constants.insert(constants.end(), {static_cast<double>(each.function), each.alpha, each.beta, each.clip});
  constants.insert(constants.end(), {static_cast<double>(rules.peephole), static_cast<double>(rules.input_forget)});
  return constants;
}

bool has_custom_rules(const LayerOptions& options) {
  static const std::vector<double> standard = constants_of(rules_of({}, 0));
  return constants_of(rules_of(options, 0)) != standard || constants_of(rules_of(options, 1)) != standard;
}

void make_rules_smooth(LayerOptions& options) {
  const CellInfo& cell = find_cell(options.cell);
  options.activations = cell.states > 1 ? "Sigmoid, Softsign, Tanh" : cell.gates > 1 ? "Sigmoid, Softsign" : "Elu";
  options.nonlinearity = "tanh";
  options.clip.reset();
  options.peephole = cell.states > 1;
  options.input_forget = false;
}

}  // namespace torch_rnn
