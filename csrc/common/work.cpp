#include "common/work.h"

#include <c10/util/hash.h>

#include "cells/cells.h"
#include "common/memo.h"

namespace torch_rnn {
namespace {

// It does not compile if a field is missing here.
auto fields_of(const LayerOptions& options) {
  const auto& [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s] = options;
  return std::tie(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s);
}

struct Request {
  LayerOptions options;
  Units units;
  Extras extras;

  size_t hash() const { return c10::get_hash(units.inputs, units.hidden, options.zoneout); }
  bool operator==(const Request& other) const {
    return units == other.units && extras == other.extras && fields_of(options) == fields_of(other.options);
  }
};

}  // namespace

std::shared_ptr<const Description> describe(const Options& options, const Units& units, const Extras& extras) {
  thread_local Memo<Request, Description> memo;
  return memo.find_shared({options, units, extras}, [&] {
    Description description{options.num_layers, options.directions(), options.reverse};
    Units of_layer = units;
    for (int64_t layer = 0; layer < std::min<int64_t>(description.layers, 2); ++layer) {
      for (int64_t side = 0; side < description.directions; ++side)
        description.steps[layer][side] = std::make_shared<step::Step>(describe_cell(options, of_layer, extras, side));
      of_layer.inputs = description.directions * units.outputs;
    }
    return description;
  });
}

Units units_of(const Call& call) {
  const CellInfo& cell = call.options.shape();
  const auto size = [&](size_t weight, int64_t axis) {
    return call.weights[weight].sym_size(axis).guard_int(__FILE__, __LINE__);
  };
  Units units = call.options.units(size(0, 1), size(0, 0) / cell.gates);
  // A recurrent weight of any other shape leaves one head, and then fails the check of its shape.
  if (cell.has_heads && call.weights.size() > 1 && call.weights[1].defined() && call.weights[1].dim() == 2) {
    if (const int64_t columns = size(1, 1); columns > 0 && units.hidden > 0 && units.hidden % columns == 0)
      units.heads = units.hidden / columns;
  }
  return units;
}

Work work_of(const Call& call, const Units& units) {
  const Options& options = call.options;
  const Extras extras{call.zoneout_mask.defined(), call.recurrent_mask.defined(), options.return_states};
  Work work{call, describe(options, units, extras), {}, {}, options.return_output, options.title()};
  if (extras.zoneout_mask) work.side_inputs.push_back(call.zoneout_mask);
  if (extras.recurrent_mask) work.contexts.push_back(call.recurrent_mask);
  return work;
}

std::vector<std::string> weight_names(const Options& options, int64_t scan) {
  const std::string suffix = options.single_step ? ""
                                                 : c10::str("_l", scan / options.directions(),
                                                            scan % options.directions() == 1 ? "_reverse" : "");
  const auto description = describe(options, {1, 1, 1});
  std::vector<std::string> names;
  for (const step::Weight& weight : description->first().weights) names.push_back(weight.name + suffix);
  return names;
}

}  // namespace torch_rnn
