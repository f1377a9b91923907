#include "cuda/stack.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>
#include <c10/core/DeviceGuard.h>

#include "common/sequences.h"
#include "cuda/pass.h"
#include "permute/cuda.h"

namespace torch_rnn::cuda {
namespace {

Tensor contiguous(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_contiguous()) return tensor;
  Tensor copy = at::empty(tensor.sizes(), tensor.options());
  copying::copy_on_gpu(tensor, copy);
  return copy;
}

Tensor slice_of(const Tensor& tensor, int64_t index) { return tensor.defined() ? tensor[index] : tensor; }

// Packed input is padded, and lengths become a mask. Nothing is read from the device.
class Stack {
 public:
  Stack(LayerRunner runner, const Call& call, const Units& units, const Saved& saved)
      : on_device_(call.input.device()),
        run_layer_(runner),
        products_(call.input),
        call_(call),
        options_(call.options),
        units_(units),
        states_(call.hx.size()),
        directions_(options_.directions()),
        roles_(options_.roles()),
        padding_(call),
        active_(contiguous(padding_.active_steps(call))),
        reset_(padding_.unpack(call.reset, 0)),
        zoneout_mask_(contiguous(padding_.unpack(call.zoneout_mask, 1))),
        dropout_mask_(padding_.unpack(call.dropout_mask, 1)),
        saved_{contiguous(saved.records), saved.layer_inputs} {
    reset_ = contiguous(reset_.defined() && active_.defined() ? reset_.logical_and(active_) : reset_);
    if (call.is_packed())
      record_index_ = padding_.unpack(at::arange(call.input.size(0), call.input.options().dtype(at::kLong)), 0);
  }

  void forward(const Tensors& results) const {
    Tensor input = first_input();
    for (int64_t layer = 0; layer < options_.num_layers; ++layer) {
      const bool last = layer + 1 == options_.num_layers;
      const Tensor kept = !last ? slice_of(saved_.layer_inputs, layer) : options_.return_output ? results[0] : Tensor();
      const Tensor output = kept.defined() && !call_.is_packed() ? kept : like(input, directions_ * units_.outputs);
      std::vector<PassInputs> passes = passes_of(layer, input);
      for (PassInputs& pass : passes) {
        const int64_t scan = layer * directions_ + pass.side;
        for (size_t state = 0; state < states_; ++state) {
          pass.first_states[state] = call_.hx[state][scan];
          pass.last_states[state] = results[1 + state][scan];
        }
        pass.output = half_of(output, pass.side);
        if (options_.return_states && states_ > 1) pass.c_sequence = like(input, units_.hidden);
      }
      run_layer_(passes, products_);
      for (const PassInputs& pass : passes) {
        for (size_t state = 0; state < states_ && options_.return_states; ++state) {
          results[1 + states_ + state][layer * directions_ + pass.side].copy_(
              padding_.pack(state == 0 ? pass.output : pass.c_sequence, 0));
        }
      }
      if (!last && dropout_mask_.defined()) output.mul_(dropout_mask_[layer]);
      if (kept.defined() && call_.is_packed()) kept.copy_(padding_.pack(output, 0));
      input = output;
    }
  }

  void backward(const Tensors& result_grads, const Tensors& grads) const {
    const auto sequence_grad = [&](size_t state, int64_t scan) {
      return options_.return_states && state < states_
                 ? padding_.unpack(slice_of(result_grads[1 + states_ + state], scan), 0)
                 : Tensor();
    };
    const int64_t lowest = lowest_layer(call_, std::ranges::find_if(grads, &Tensor::defined) - grads.begin());
    Tensor output = options_.return_output ? padding_.unpack(result_grads.front(), 0) : Tensor();
    for (int64_t layer = options_.num_layers - 1; layer >= lowest; --layer) {
      const Tensor input = layer == 0 ? first_input() : contiguous(padding_.unpack(saved_.layer_inputs[layer - 1], 0));
      const Tensor input_grad = input_grad_for(input, layer, layer > lowest, grads.front());
      if (output.defined() && output.stride(2) > 1) output = contiguous(output);  // so that a warp's reads coalesce
      std::vector<PassInputs> passes = passes_of(layer, input);
      for (PassInputs& pass : passes) {
        const int64_t scan = layer * directions_ + pass.side;
        for (size_t state = 0; state < states_; ++state) {
          pass.first_states[state] = slice_of(result_grads[1 + state], scan);
          pass.last_states[state] = slice_of(grads[1 + state], scan);
        }
        if (output.defined()) pass.output = half_of(output, pass.side);
        if (const Tensor h = sequence_grad(0, scan); h.defined())
          pass.output = output.defined() ? pass.output.add(h) : h;
        pass.c_sequence = contiguous(sequence_grad(1, scan));
        pass.backward = true;
        pass.input_grad = input_grad;
        pass.grads = by_role(at::TensorList(grads).slice(1 + states_), scan);
      }
      run_layer_(passes, products_);
      if (layer > lowest) {
        if (dropout_mask_.defined()) input_grad.mul_(dropout_mask_[layer - 1]);
        output = input_grad.to(input.scalar_type());
      } else if (input_grad.defined() && !input_grad.is_same(grads.front())) {
        grads.front().copy_(padding_.pack(input_grad, 0));
      }
    }
  }

 private:
  // It is rounded only once, so it is in the type of sums if a second direction or dropout follows the first product.
  Tensor input_grad_for(const Tensor& input, int64_t layer, bool goes_on, const Tensor& result) const {
    if (!goes_on && !result.defined()) return {};
    const bool is_final = directions_ == 1 && (layer == 0 || !dropout_mask_.defined());
    const at::ScalarType dtype = is_final || input.scalar_type() == at::kDouble ? input.scalar_type() : at::kFloat;
    const bool direct = layer == 0 && !call_.is_packed() && dtype == input.scalar_type();
    return direct ? result : input.new_empty(input.sizes(), dtype);
  }

  static Tensor like(const Tensor& input, int64_t values) {
    return input.new_empty({input.size(0), input.size(1), values});
  }
  Tensor half_of(const Tensor& output, int64_t side) const {
    return output.narrow(2, side * units_.outputs, units_.outputs);
  }

  // Padding must not reach a product, where 0 × NaN would spoil the weights' gradient.
  Tensor first_input() const {
    const Tensor input = padding_.unpack(call_.input, 0);
    return contiguous(active_.defined() ? at::where(active_.unsqueeze(2), input, 0) : input);
  }

  bool has_resets() const { return reset_.defined() && reset_.size(0) > 0; }

  // A reset at step 0 drops a forward scan's initial state, and so its gradient.
  Tensor cut_at_start(int64_t side) const {
    return has_resets() && !options_.runs_backwards(side) ? reset_[0] : Tensor();
  }

  // A reset at step t follows step t - 1 of a forward scan, and step t of a backward one.
  Tensor cuts(int64_t side) const {
    if (!has_resets()) return {};
    const Tensor inner = reset_.slice(0, 1), none = reset_.new_zeros({1, reset_.size(1)});
    return contiguous(options_.runs_backwards(side) ? at::cat({none, inner}) : at::cat({inner, none}));
  }

  std::array<Tensor, kRoles> by_role(at::TensorList list, int64_t scan) const {
    std::array<Tensor, kRoles> tensors;
    for (size_t role = 0; role < roles_.size(); ++role)
      tensors[roles_[role]] = contiguous(list[scan * roles_.size() + role]);
    return tensors;
  }

  std::vector<PassInputs> passes_of(int64_t layer, const Tensor& input) const {
    std::vector<PassInputs> passes;
    for (int64_t side = 0; side < directions_; ++side) {
      const int64_t scan = layer * directions_ + side;
      passes.push_back({options_, units_, side, input, by_role(call_.weights, scan), active_, cuts(side),
                        cut_at_start(side), slice_of(zoneout_mask_, scan),
                        contiguous(slice_of(call_.recurrent_mask, scan)), slice_of(saved_.records, scan),
                        record_index_});
    }
    return passes;
  }

  const c10::DeviceGuard on_device_;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  const LayerRunner run_layer_;
  const Products products_;
  const Call& call_;
  const Options& options_;
  const Units units_;
  const size_t states_;
  const int64_t directions_;
  const std::vector<Role> roles_;
  const Padding padding_;
  const Tensor active_;
  Tensor reset_;
  const Tensor zoneout_mask_, dropout_mask_;
  const Saved saved_;
  Tensor record_index_;
};

}  // namespace

void forward(LayerRunner runner, const Call& call, const Units& units, const Tensors& results, const Saved& saved) {
  Stack(runner, call, units, saved).forward(results);
}

void backward(LayerRunner runner, const Call& call, const Units& units, const Saved& saved, const Tensors& result_grads,
              const Tensors& grads) {
  Stack(runner, call, units, saved).backward(result_grads, grads);
}

}  // namespace torch_rnn::cuda
