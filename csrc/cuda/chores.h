// Collects small copies, fills and sums, and runs them in one launch: each of its own would cost more than its work.
#pragma once

#include "cuda/products.h"

namespace torch_rnn::cuda {

// None may depend on another of the same `run`, and their tensors must live until then. Each `to` is contiguous; if it
// is undefined, nothing is done.
class Chores {
 public:
  // `from` is a matrix with any strides, and stands for zeros if it is undefined. So do its rows that `cleared` marks.
  void copy(const Tensor& from, const Tensor& to, const Tensor& cleared) { add(from, to, cleared, false); }
  void zero(const Tensor& to) { add({}, to, {}, false); }
  void sum_rows(const Tensor& from, const Tensor& to) { add(from, to, {}, true); }

  void run() {
    if (list_.count > 0) launchers()->chores(list_);
    list_.count = 0;
  }

 private:
  void add(const Tensor& from, const Tensor& to, const Tensor& cleared, bool sums_rows) {
    if (!to.defined() || to.numel() == 0) return;
    if (list_.count == ChoreList::kMost) run();
    list_.chores[list_.count++] = {.to = address(to),
                                   .from = address(from),
                                   .cleared = address<uint8_t>(cleared),
                                   .rows = from.defined() ? from.size(0) : 1,
                                   .columns = from.defined() ? from.size(1) : to.numel(),
                                   .row_stride = from.defined() ? from.stride(0) : 0,
                                   .column_stride = from.defined() ? from.stride(1) : 0,
                                   .to_storage = storage_of(to),
                                   .from_storage = storage_of(from.defined() ? from : to),
                                   .sums_rows = sums_rows};
  }

  ChoreList list_{};
};

}  // namespace torch_rnn::cuda
