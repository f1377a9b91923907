#include "common/sequences.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <torch/library.h>

#include <limits>

namespace torch_rnn {
namespace {

void check_index_vector(std::string_view title, const char* name, const Tensor& tensor) {
  TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided, title, ": ", name, " must be a dense tensor");
  TORCH_CHECK(tensor.dim() == 1 && tensor.scalar_type() == at::kLong, title, ": ", name,
              " must be an int64 vector, got ", tensor.scalar_type(), " of shape ", tensor.sym_sizes());
}

// The two operators below are opaque to tracing, so a compiled graph still checks its values on every run.
// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
Tensor check_and_copy_lengths(const Tensor& lengths, c10::SymInt steps, std::string_view title, std::string_view name) {
  check_index_vector(title, "lengths", lengths);
  if (lengths.is_cpu()) check_length_values(title, name, lengths, steps.expect_int());
  return lengths.clone(at::MemoryFormat::Contiguous);
}

Tensor packed_places(const Tensor& batch_sizes, const std::optional<Tensor>& sorted_indices, c10::SymInt tokens,
                     c10::SymInt rows, std::string_view title) {
  check_index_vector(title, "batch_sizes", batch_sizes);
  if (sorted_indices) check_index_vector(title, "sorted_indices", *sorted_indices);
  TORCH_SYM_CHECK(tokens.sym_ge(0), title, ": tokens must not be negative, got ", tokens);
  TORCH_CHECK(tokens.maybe_as_int().value_or(0) <= std::numeric_limits<int64_t>::max() / int64_t{sizeof(int64_t)},
              title, ": tokens is too large for a tensor, got ", tokens);
  if (batch_sizes.is_meta()) return at::empty_symint({std::move(tokens)}, batch_sizes.options());

  TORCH_CHECK(!sorted_indices || !sorted_indices->is_meta(), title,
              ": sorted_indices must have values as batch_sizes has, got a meta tensor");
  const Tensor order = sorted_indices ? sorted_indices->cpu().contiguous() : Tensor();
  const int64_t row_count = rows.expect_int();
  check_packed_values(title, batch_sizes, order, tokens.expect_int(), row_count);
  Tensor places = at::empty({tokens.expect_int()}, batch_sizes.options());
  auto* place = places.mutable_data_ptr<int64_t>();
  const auto sizes = batch_sizes.accessor<const int64_t, 1>();
  const int64_t* caller_rows = order.defined() ? order.const_data_ptr<int64_t>() : nullptr;
  for (int64_t step = 0; step < sizes.size(0); ++step) {
    for (int64_t row = 0; row < sizes[step]; ++row) {
      *place++ = step * row_count + (caller_rows != nullptr ? caller_rows[row] : row);
    }
  }
  return places;
}
// NOLINTEND(performance-unnecessary-value-param)

template <auto& kKernel>
auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<std::remove_reference_t<decltype(kKernel)>>();
}

TORCH_LIBRARY_FRAGMENT(torch_rnn, library) {
  library.def("_checked_lengths(Tensor lengths, SymInt steps, str title, str name) -> Tensor");
  library.def(
      "_packed_places(Tensor batch_sizes, Tensor? sorted_indices, SymInt tokens, SymInt rows, str title) -> Tensor");
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta}) {
    library.impl("_checked_lengths", torch::dispatch(key, TORCH_FN(check_and_copy_lengths)));
    library.impl("_packed_places", torch::dispatch(key, TORCH_FN(packed_places)));
  }
}

}  // namespace

void check_length_values(std::string_view title, std::string_view name, const Tensor& lengths, int64_t steps) {
  const auto values = lengths.accessor<const int64_t, 1>();
  for (int64_t row = 0; row < values.size(0); ++row) {
    TORCH_CHECK(values[row] >= 0 && values[row] <= steps, title, ": ", name, " must lie in [0, ", steps,
                "] (the input's steps), got ", name, "[", row, "] = ", values[row]);
  }
}

Tensor checked_lengths(const char* title, const char* name, const Tensor& lengths, const c10::SymInt& steps) {
  static const auto check = find_operator<check_and_copy_lengths>("torch_rnn::_checked_lengths");
  return check.call(lengths, steps, title, name);
}

void check_packed_values(std::string_view title, const Tensor& batch_sizes, const Tensor& sorted_indices,
                         int64_t tokens, int64_t rows, const char* states_name) {
  TORCH_CHECK(batch_sizes.is_cpu(), title, ": batch_sizes must be on the CPU, got ", batch_sizes.device());
  // A public operator's arguments may still be lazy zeros or negations.
  const Tensor resolved = batch_sizes._is_zerotensor() ? batch_sizes.clone() : batch_sizes.resolve_neg();
  const auto sizes = resolved.accessor<const int64_t, 1>();
  int64_t total = 0;
  for (int64_t step = 0; step < sizes.size(0); ++step) {
    TORCH_CHECK(sizes[step] >= 0 && sizes[step] <= tokens, title, ": batch_sizes must lie in [0, ", tokens,
                "] (the packed input's rows), got batch_sizes[", step, "] = ", sizes[step]);
    TORCH_CHECK(step == 0 || sizes[step] <= sizes[step - 1], title, ": batch_sizes must never grow, got batch_sizes[",
                step, "] = ", sizes[step], " after ", sizes[step - 1]);
    total += sizes[step];
  }
  TORCH_CHECK(total == tokens, title, ": batch_sizes must sum to the packed input's ", tokens, " rows, got ", total);
  TORCH_CHECK(rows >= 0, title, ": the batch must not be negative, got ", rows);
  TORCH_CHECK(sizes.size(0) == 0 || sizes[0] == rows, title, ": ", states_name, " must have a batch of ", sizes[0],
              " (batch_sizes[0]), got ", rows);
  if (!sorted_indices.defined()) return;

  const auto order = sorted_indices.accessor<const int64_t, 1>();
  TORCH_CHECK(order.size(0) == rows, title, ": sorted_indices must have shape [", rows, "] (batch), got ",
              sorted_indices.sizes());
  std::vector<bool> seen(rows);
  for (int64_t row = 0; row < rows; ++row) {
    TORCH_CHECK(order[row] >= 0 && order[row] < rows && !seen[order[row]], title,
                ": sorted_indices must hold each of 0 to ", rows - 1, " once, got sorted_indices[", row,
                "] = ", order[row]);
    seen[order[row]] = true;
  }
}

Tensor upload(const Tensor& fresh, at::Device device) {
  return fresh.to(device, fresh.scalar_type(), /*non_blocking=*/true);
}

Padding::Padding(const Operands& call, const char* title)
    : title_(title),
      steps_((call.is_packed() ? call.batch_sizes : call.input).sym_size(0)),
      rows_(call.hx.front().sym_size(1)) {
  if (!call.is_packed()) return;
  static const auto find_places = find_operator<packed_places>("torch_rnn::_packed_places");
  const Tensor& order = call.sorted_indices;
  const bool orders_on_host = order.defined() && order.is_cpu();
  places_ = upload(find_places.call(call.batch_sizes, orders_on_host ? std::optional(order) : std::nullopt,
                                    call.input.sym_size(0), rows_, title),
                   call.input.device());
  if (!order.defined() || orders_on_host) return;
  // Reading the order from a GPU would wait for it.
  const Tensor sorted_rows = places_.remainder(c10::Scalar(rows_));
  places_ = places_.sub(sorted_rows).add(order.index_select(0, sorted_rows));
}

Tensor Padding::pack(const Tensor& padded, int64_t dim) const {
  return places_.defined() && padded.defined() ? padded.flatten(dim, dim + 1).index_select(dim, places_) : padded;
}

Tensor Padding::unpack(const Tensor& packed, int64_t dim) const {
  if (!places_.defined() || !packed.defined()) return packed;
  auto sizes = packed.sym_sizes().vec();
  sizes[dim] = steps_ * rows_;
  return packed.new_zeros_symint(sizes).index_copy(dim, places_, packed).unflatten_symint(dim, {steps_, rows_});
}

Tensor Padding::active_steps(const Operands& call) const {
  const auto flags = call.input.options().dtype(at::kBool);
  if (places_.defined()) {
    return unpack(call.mask.defined() ? call.mask : at::ones_symint(places_.sym_sizes(), flags), 0);
  }
  if (!call.lengths.defined()) return call.mask;
  const Tensor lengths = upload(checked_lengths(title_, "lengths", call.lengths, steps_), call.input.device());
  const Tensor within = at::arange(steps_, lengths.options()).unsqueeze(1).lt(lengths);
  return call.mask.defined() ? within.logical_and(call.mask) : within;
}

}  // namespace torch_rnn
