#include "common/options.h"

#include <c10/util/Exception.h>

#include <array>
#include <limits>

#include "common/option_table.h"
#include "common/rules.h"

namespace torch_rnn {

CellKind Options::kind() const {
  if (cell == "lstm") return layer_norm ? CellKind::kNormalizedLstm : CellKind::kLstm;
  if (cell == "gru") return reset_after ? CellKind::kGru : CellKind::kResetBeforeGru;
  if (cell == "rnn") return CellKind::kRnn;
  TORCH_CHECK_VALUE(cell == "indrnn", "torch_rnn: cell must be 'lstm', 'gru', 'rnn' or 'indrnn', got '", cell, "'");
  return CellKind::kIndRnn;
}

const char* Options::title() const {
  if (cell == "lstm") return single_step ? "LSTMCell" : "LSTM";
  if (cell == "gru") return single_step ? "GRUCell" : "GRU";
  if (cell == "rnn") return single_step ? "RNNCell" : "RNN";
  return "IndRNN";
}

std::vector<Role> Options::roles() const {
  const CellShape cell_shape = shape();
  const bool dense = cell_shape.recurrent_gates > 0;
  std::vector<Role> list;
  list.reserve(kRoles);
  list.insert(list.end(), {kWeightIh, dense ? kWeightHh : kDiagonal});
  if (bias) list.insert(list.end(), {kBiasIh, kBiasHh});
  if (proj_size > 0) list.push_back(kWeightHr);
  if (peephole) list.push_back(kPeephole);
  if (layer_norm) list.push_back(kGainIh);
  if (layer_norm && dense) list.push_back(kGainHh);
  if (cell_shape.link == Link::kNormalize) list.insert(list.end(), {kGainC, kShiftC});
  return list;
}

Units Options::units(int64_t inputs, int64_t hidden) const {
  constexpr int64_t kMostUnits = std::numeric_limits<int32_t>::max();  // keeps a weight's rows far from overflow
  TORCH_CHECK_VALUE(inputs >= 0, title(), ": input_size must not be negative, got ", inputs);
  const int64_t least = single_step ? 0 : 1;  // as in torch.nn
  TORCH_CHECK_VALUE(hidden >= least && hidden <= kMostUnits, title(), ": hidden_size must lie in [", least, ", ",
                    kMostUnits, "], got ", hidden);
  TORCH_CHECK_VALUE(proj_size == 0 || proj_size < hidden, title(), ": proj_size must be smaller than hidden_size, ",
                    hidden, ", got ", proj_size);
  return {inputs, hidden, proj_size > 0 ? proj_size : hidden};
}

c10::SmallVector<int64_t, 2> Options::weight_shape(Role role, int64_t scan, const Units& units) const {
  if (role == kWeightHr) return {units.outputs, units.hidden};
  const int64_t rows = segments_of(role, shape()) * units.hidden;
  if (role == kWeightIh) return {rows, scan < directions() ? units.inputs : directions() * units.outputs};
  if (role == kWeightHh) return {rows, units.outputs};
  return {rows};
}

std::string Options::weight_name(Role role, int64_t scan) const {
  constexpr std::array<const char*, kRoles> kNames{"weight_ih", "weight_hh", "weight_hh", "bias_ih",
                                                   "bias_hh",   "weight_hr", "weight_ch", "gain_ih",
                                                   "gain_hh",   "gain_c",    "shift_c"};
  if (single_step) return kNames[role];
  return c10::str(kNames[role], "_l", scan / directions(), scan % directions() == 1 ? "_reverse" : "");
}

void Options::check() const {
  constexpr int64_t kMostLayers = 1 << 20;  // keeps products of counts far from overflow
  check_cell_takes_options(*this);
  TORCH_CHECK_VALUE(num_layers > 0 && num_layers <= kMostLayers, title(), ": num_layers must lie in [1, ", kMostLayers,
                    "], got ", num_layers);
  TORCH_CHECK_VALUE(!single_step || scans() == 1, title(), ": a single step has one layer and one direction");
  TORCH_CHECK_VALUE(proj_size >= 0, title(), ": proj_size must not be negative, got ", proj_size);
  TORCH_CHECK_VALUE(!(reverse && bidirectional), title(),
                    ": reverse=True makes a single direction run backwards, so it cannot go with bidirectional=True");
  TORCH_CHECK_VALUE(!clip || *clip > 0, title(), ": clip must be positive or None, got ", clip.value_or(0));
  TORCH_CHECK_VALUE(nonlinearity == "tanh" || nonlinearity == "relu", title(),
                    ": nonlinearity must be 'tanh' or 'relu', got '", nonlinearity, "'");
  TORCH_CHECK_VALUE(nonlinearity == "tanh" || activations.empty(), title(),
                    ": give either nonlinearity or activations, got '", nonlinearity, "' and '", activations, "'");
  TORCH_CHECK_VALUE(backend == "auto" || backend == "cpu" || backend == "composite" || backend == "cudnn" ||
                        backend == "stepwise" || backend == "persistent" || backend == kOwnKernels,
                    title(), ": backend must be 'auto', 'cpu', 'cudnn', 'stepwise', 'persistent' or 'composite', got '",
                    backend, "'");
  for (const auto& [name, rate] :
       {std::pair{"dropout", dropout}, std::pair{"zoneout", zoneout}, std::pair{"weight_dropout", weight_dropout},
        std::pair{"recurrent_dropout", recurrent_dropout}}) {
    TORCH_CHECK_VALUE(rate >= 0 && rate <= 1, title(), ": ", name, " must lie in [0, 1], got ", rate);
  }
  if (!activations.empty()) rules_of(*this, 0);
}

}  // namespace torch_rnn
