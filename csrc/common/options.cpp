#include "common/options.h"

#include <c10/util/Exception.h>

#include <limits>

#include "cells/cells.h"
#include "cells/rules.h"
#include "common/option_table.h"

namespace torch_rnn {

const CellInfo& Options::shape() const { return find_cell(cell); }

const char* Options::title() const { return single_step ? shape().step_title : shape().title; }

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
  if (!activations.empty()) rules_of(*this, 0, title());
}

}  // namespace torch_rnn
