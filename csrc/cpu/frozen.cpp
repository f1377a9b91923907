#include "cpu/frozen.h"

#include <ATen/ops/zeros.h>

#include "cpu/scan/matrices.h"
#include "cpu/tensors.h"

namespace torch_rnn::cpu {
namespace {

template <class T>
class Frozen final : public FrozenStack {
 public:
  Frozen(const Description& stack, at::TensorList weights, at::ScalarType dtype)
      : between_(weights.front().scalar_type()),
        units_(stack.output_units()),
        outputs_(stack.directions * units_),
        matrices_(stack.scans()) {
    const size_t each = stack.first().weights.size();
    for (int64_t index = 0, scan = 0; index < stack.layers; ++index) {
      Layer<T>& layer = layers_.emplace_back(Layer<T>{active_kernels<T>(), nullptr, at::get_num_threads()});
      for (int64_t side = 0; side < stack.directions; ++side, ++scan) {
        Direction<T>& direction = layer.directions.emplace_back();
        direction.layout = layouts_.emplace_back(forward_layout<T>(stack.step_of(index, side), false)).get();
        direction.backwards = stack.runs_backwards(side);
        freeze(direction, layer.kernels, weights.slice(scan * each, each), dtype, matrices_[scan]);
      }
    }
  }

  int64_t weight_bytes() const override {
    int64_t bytes = 0;
    for (const Tensor& weight : weights_) bytes += static_cast<int64_t>(weight.nbytes());
    return bytes;
  }

  int64_t workspace_bytes(int64_t steps, int64_t rows) const override {
    return scratch_bytes(steps, rows) +
           buffers() * steps * rows * outputs_ * static_cast<int64_t>(c10::elementSize(between_));
  }

  Workspace make_workspace(int64_t steps, int64_t rows) const override {
    Workspace workspace{Schedule({.steps = steps, .rows = rows}), Scratch::allocate(scratch_bytes(steps, rows)), {}};
    for (int64_t index = 0; index < buffers(); ++index) workspace.layer_outputs[index] = make_buffer(steps, rows);
    return workspace;
  }

  void run(const Binding& binding, Workspace& workspace) const override {
    workspace.schedule.assign({.steps = binding.steps, .rows = binding.rows, .lengths = binding.lengths});
    if (workspace.schedule.tokens() < binding.steps * binding.rows) binding.output.zero_();
    StoredRows<const T> input = stored_rows<const T>(binding.input, binding.step_axis, binding.row_axis);
    int64_t scan = 0;
    for (size_t index = 0; index < layers_.size(); ++index) {
      const bool last = index + 1 == layers_.size();
      Tensor& buffer = workspace.layer_outputs[index % 2];
      if (!last && !buffer.defined()) buffer = make_buffer(binding.steps, binding.rows);
      Layer<T> layer = layers_[index];
      layer.schedule = &workspace.schedule;
      layer.threads = std::min(layer.threads, available_threads());
      layer.scratch = workspace.scratch.memory ? &workspace.scratch : nullptr;
      for (int64_t side = 0; side < std::ssize(layer.directions); ++side, ++scan) {
        Direction<T>& direction = layer.directions[side];
        direction.inputs.push_back(input);
        direction.outputs.push_back(
            last ? stored_rows<T>(binding.output, binding.step_axis, binding.row_axis, side * units_)
                 : stored_rows<T>(buffer, 0, 1, side * units_));
        for (const Tensor& state : binding.initial)
          direction.first_states.push_back(stored_values<const T>(state, scan));
        for (const Tensor& state : binding.final) direction.last_states.push_back(stored_values<T>(state, scan));
        direction.first_states.resize(binding.final.size());
      }
      run_scans(layer);
      if (!last) input = stored_rows<const T>(buffer, 0, 1);
    }
  }

 private:
  static constexpr at::ScalarType kSumType = c10::CppTypeToScalarType<T>::value;

  void freeze(Direction<T>& direction, const Kernels<T>& kernels, at::TensorList weights, at::ScalarType dtype,
              std::vector<StoredValues<const T>>& matrices) {
    const auto widened = [&](int weight) { return contiguous(weights[weight].to(kSumType)); };
    const auto keep = [this](Tensor tensor) {
      return stored_values<const T>(weights_.emplace_back(std::move(tensor)));
    };
    direction.weights.resize(weights.size());
    for (const auto& vector : direction.layout->vectors)
      direction.weights[vector.weight] = keep(widened(vector.weight).clone());
    matrices.reserve(1);  // so that its address is not null
    for (const auto& [shape, when] : direction.layout->products) {
      const Tensor wide = widened(shape.weight);
      const auto source = stored_values<const T>(wide).from(shape.first_row * shape.depth);
      const Tensor packed = at::zeros({ForwardMatrix<T>(source, shape, nullptr).packed_size()}, wide.options());
      const ForwardMatrix<T> matrix(source, shape, data_of<T>(packed));
      matrix.pack(kernels, {0, matrix.packed_lines()}, 0, 1);
      matrices.push_back(keep(packed.to(dtype)));
    }
    direction.packed = matrices.data();
  }

  int64_t buffers() const { return std::min<int64_t>(std::ssize(layers_) - 1, 2); }
  Tensor make_buffer(int64_t steps, int64_t rows) const { return at::empty({steps, rows, outputs_}, between_); }

  int64_t scratch_bytes(int64_t steps, int64_t rows) const {
    const Schedule largest({.steps = steps, .rows = rows});
    int64_t bytes = 0;
    for (Layer<T> layer : layers_) {
      layer.schedule = &largest;
      bytes = std::max(bytes, most_frozen_scratch(layer));
    }
    return bytes;
  }

  const at::ScalarType between_;                              // the dtype of each layer's output
  const int64_t units_, outputs_;                             // of one direction, and of both
  std::vector<std::vector<StoredValues<const T>>> matrices_;  // for each scan
  std::vector<std::shared_ptr<const Layout<T>>> layouts_;
  std::vector<Layer<T>> layers_;
  Tensors weights_;
};

}  // namespace

std::unique_ptr<const FrozenStack> FrozenStack::make(const std::shared_ptr<const Description>& stack,
                                                     at::TensorList weights, at::ScalarType dtype) {
  if (dtype == at::kDouble) return std::make_unique<Frozen<double>>(*stack, weights, dtype);
  return std::make_unique<Frozen<float>>(*stack, weights, dtype);
}

}  // namespace torch_rnn::cpu
