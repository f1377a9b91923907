#include "plan/signature.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/InferenceMode.h>

namespace torch_rnn {
namespace {

bool is_plain(const Tensor& tensor) {
  return !tensor.key_set().has_any(at::kTensorSubclassLike) && tensor.has_storage() && !tensor.is_meta() &&
         !tensor._is_zerotensor();
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  const auto bytes_of = [](const Tensor& tensor) {
    const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    int64_t last = 0;
    for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
    const auto first = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    return std::pair{first, first + (last + 1) * tensor.element_size()};
  };
  if (a.numel() == 0 || b.numel() == 0) return false;
  const auto one = bytes_of(a), other = bytes_of(b);
  return one.first < other.second && other.first < one.second;
}

// Each axis must step over all the axes of smaller stride.
bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    int64_t inner = 0;
    for (int64_t other = 0; other < tensor.dim(); ++other) {
      if (other != axis && tensor.stride(other) <= tensor.stride(axis))
        inner += (tensor.size(other) - 1) * tensor.stride(other);
    }
    if (tensor.size(axis) > 1 && tensor.stride(axis) <= inner) return true;
  }
  return false;
}

// Calls body(the name of a leaf). Only an error needs the leaf's path, and joining the two would allocate.
template <class Body>
void check_leaf(const char* name, const Leaf& leaf, const Body& body) {
  try {
    body(name);
  } catch (const c10::Error&) {
    body((name + leaf.path).c_str());
    throw;
  }
}

void check_count(const Checker& check, const char* name, size_t given, size_t expected) {
  TORCH_CHECK(given == expected, check.title(), ": ", name, " must be ", expected,
              expected == 1 ? " tensor" : " tensors", ", got ", given);
}

void check_shape(const Checker& check, const char* name, const Tensor& tensor, at::IntArrayRef expected,
                 const char* meaning) {
  if (tensor.sizes() != expected) check.shape(name, tensor, c10::fromIntArrayRefKnownNonNegative(expected), meaning);
}

std::string after_batch(const Leaf& leaf) { return (leaf.shape.empty() ? "" : ", ") + c10::Join(", ", leaf.shape); }

}  // namespace

void check_real(const Checker& check, const Name& name, const Tensor& tensor) {
  check.dense(name, tensor);
  TORCH_CHECK(is_plain(tensor), check.title(), ": ", name,
              " must be a plain tensor with memory of its own; a plan cannot be traced or transformed");
}

std::vector<Leaf> read_leaves(EntryReader& reader, const std::string& name) {
  constexpr int64_t kMostUnits = 1 << 24;  // with the plan's limits, this keeps sizes in bytes from overflow
  constexpr size_t kMostAxes = 32;
  std::vector<Leaf> leaves;
  for (std::string each; each = c10::str(name, ".", leaves.size()), leaves.empty() || reader.has(each + ".path");) {
    leaves.push_back({reader.text(each + ".path"), reader.integers(each + ".shape"), reader.dtype(each + ".dtype")});
    if (reader.has(each + ".words")) {
      leaves.back().words = reader.integer(each + ".words");
      EntryReader::require(leaves.back().words == words_in(leaves.back().dtype), each + ".words",
                           "2 for int32 and 4 for int64");
    }
    int64_t units = 1;
    for (const int64_t size : leaves.back().shape) {
      TORCH_CHECK_VALUE(size > 0 && size <= kMostUnits / units && leaves.back().shape.size() <= kMostAxes,
                        "Plan: a row of ", name, leaves.back().path, " must have 1 to ", kMostUnits,
                        " numbers on at most ", kMostAxes, " axes");
      units *= size;
    }
  }
  return leaves;
}

at::DimVector Signature::sequence_shape(const Leaf& leaf, const InputLayout& layout) {
  at::DimVector shape(layout.axes());
  shape[layout.step_axis] = layout.steps;
  shape[layout.row_axis] = layout.rows;
  shape.append(leaf.shape.begin(), leaf.shape.end());
  return shape;
}

at::DimVector Signature::state_shape(const Leaf& leaf, int64_t rows) const {
  at::DimVector shape = layers > 0 ? at::DimVector{layers, rows} : at::DimVector{rows};
  shape.append(leaf.shape.begin(), leaf.shape.end());
  return shape;
}

InputLayout Signature::check_inputs(const Checker& check, at::TensorList given) const {
  check_count(check, "input", given.size(), inputs.size());
  InputLayout layout{};
  for (size_t index = 0; index < given.size(); ++index) {
    const Leaf& leaf = inputs[index];
    const Tensor& input = given[index];
    check_leaf("input", leaf, [&](const char* name) {
      check_real(check, name, input);
      check.device(name, input);
      check.dtype(name, input, leaf.dtype);
      const at::IntArrayRef sizes = input.sizes();
      const int64_t axes = std::ssize(sizes) - std::ssize(leaf.shape);
      TORCH_CHECK((axes == 1 || axes == 2) && sizes.slice(axes) == at::IntArrayRef(leaf.shape), check.title(), ": ",
                  name, " must have shape ", batch_first ? "[batch, steps" : "[steps, batch", after_batch(leaf),
                  "] or [batch", after_batch(leaf), "], got ", sizes);
      if (index > 0) {
        TORCH_CHECK(sizes.slice(0, axes) == given[0].sizes().slice(0, layout.axes()), check.title(), ": ", name,
                    " must have the steps and the batch of input", inputs[0].path, ", ",
                    given[0].sizes().slice(0, layout.axes()), ", got shape ", sizes);
        return;
      }
      const int64_t step_axis = axes == 2 && batch_first ? 1 : 0, row_axis = axes == 2 ? 1 - step_axis : 0;
      layout = {axes == 2 ? sizes[step_axis] : 1, sizes[row_axis], step_axis, row_axis};
    });
  }
  TORCH_CHECK(layout.steps <= max_steps, check.title(), ": input must have at most ", max_steps,
              " steps (max_steps), got ", layout.steps);
  TORCH_CHECK(layout.rows <= batch_size, check.title(), ": input must have at most ", batch_size,
              " rows (batch_size), got ", layout.rows);
  return layout;
}

void Signature::check_states(const Checker& check, const char* name, at::TensorList given, int64_t rows) const {
  TORCH_CHECK(!is_of_layer || given.size() == states.size(), check.title(), ": ", name, " must be ",
              states.size() == 1 ? "one tensor" : "a pair (h, c)", ", got ", given.size(),
              given.size() == 1 ? " tensor" : " tensors");
  check_count(check, name, given.size(), states.size());
  for (size_t index = 0; index < given.size(); ++index) {
    const Leaf& leaf = states[index];
    const Tensor& state = given[index];
    check_leaf(name, leaf, [&](const char* each) {
      check_real(check, each, state);
      check_shape(check, each, state, state_shape(leaf, rows),
                  layers > 0 ? "layers × directions, batch, hidden" : "batch, then as the example's");
      check.device(each, state);
      // A cell may widen its first state, such as bools that become spikes.
      const at::ScalarType dtype = state.scalar_type(), wide = widened(leaf.dtype);
      if (dtype != wide && (is_of_layer || c10::promoteTypes(dtype, wide) != wide))
        check.dtype(each, state, leaf.dtype);
    });
  }
}

void Signature::check_out(const Checker& check, at::TensorList out, const InputLayout& layout,
                          at::TensorList given_inputs, at::TensorList hx) const {
  check_count(check, "out", out.size(), outputs.size());
  const char* title = check.title();
  for (size_t index = 0; index < out.size(); ++index) {
    const Tensor& each = out[index];
    check_leaf("out", outputs[index], [&](const char* name) {
      check_real(check, name, each);
      check_shape(check, name, each, sequence_shape(outputs[index], layout), "as the input, with the outputs last");
      check.device(name, each);
      check.dtype(name, each, outputs[index].dtype);
      TORCH_CHECK(!each.requires_grad(), title, ": ", name, " must not require grad, since a plan has no gradients");
      for (const Tensor& input : given_inputs) {
        TORCH_CHECK(!may_overlap(each, input), title, ": ", name,
                    " must not overlap the input, nor lie between its elements");
      }
      for (const Tensor& state : hx) TORCH_CHECK(!may_overlap(each, state), title, ": ", name, " must not overlap hx");
      for (const Tensor& other : out.slice(0, index)) {
        TORCH_CHECK(!may_overlap(each, other), title, ": ", name,
                    " must not overlap another output, nor lie between its elements");
      }
      TORCH_CHECK(!may_overlap_itself(each), title, ": ", name, " must not overlap itself, got shape ", each.sizes(),
                  " with strides ", each.strides());
      TORCH_CHECK(!each.is_inference() || c10::InferenceMode::is_enabled(), title, ": ", name,
                  " was made in inference mode, and can be written only there");
    });
  }
  for (const Tensor& each : out) {
    if (!each.is_inference()) each.unsafeGetTensorImpl()->bump_version();
  }
}

Tensor Signature::checked_flags(const Checker& check, const char* name, const Tensor& flags,
                                const InputLayout& layout) {
  if (!flags.defined()) return flags;
  check_real(check, name, flags);
  check_shape(check, name, flags, sequence_shape({}, layout),
              layout.is_frame()       ? "batch"
              : layout.step_axis == 0 ? "steps, batch"
                                      : "batch, steps");
  check.device(name, flags);
  return flags.scalar_type() == at::kBool ? flags : flags.ne(0);
}

}  // namespace torch_rnn
