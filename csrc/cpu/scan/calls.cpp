#include "cpu/scan/calls.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include "common/aten_calls.h"

namespace torch_rnn::cpu {
namespace {

template <class T>
Tensor copy_of_rows(const PartRows<T>& from, Range rows, int64_t units) {
  Tensor tensor = at::empty({rows.end - rows.begin, units}, c10::CppTypeToScalarType<T>::value);
  T* to = tensor.mutable_data_ptr<T>();
  for (int64_t row = rows.begin; row < rows.end; ++row) to = std::copy_n(from[row], units, to);
  return tensor;
}

template <class T>
void copy_to_rows(const PartRows<T>& to, Range rows, const Tensor& tensor) {
  const Tensor dense = tensor.contiguous();
  const T* from = dense.const_data_ptr<T>();
  for (int64_t row = rows.begin, units = dense.size(1); row < rows.end; ++row, from += units)
    std::copy_n(from, units, to[row]);
}

// Its b is [depth, columns] and contiguous, and so may have to be packed to be read in whole lines.
template <class T>
void multiply_dense(const Kernels<T>& kernels, Product<T> product, T* packed) {
  const bool packs = product.columns % kLine<T> != 0;
  product.b_line_stride = packs ? product.depth * kLine<T> : kLine<T>;
  product.b_depth_stride = packs ? kLine<T> : product.columns;
  for (int64_t level = 0; level < product.depth && packs; ++level) {
    kernels.pack_row(packed + level * kLine<T>, product.b_line_stride,
                     static_cast<const T*>(product.b) + level * product.columns, Format::kNative, product.columns);
  }
  if (packs) product.b = packed;
  kernels.multiply(product);
}

}  // namespace

template <class T>
void multiply_matrices(const CallJob<T>& job, const Kernels<T>& kernels, const step::Matmul& sizes,
                       std::byte* scratch) {
  const auto [count, rows, depth, columns] = sizes;
  const auto &left = job.operands[0], &right = job.operands[1];
  T* const packed = reinterpret_cast<T*>(scratch);
  for (int64_t token = job.rows.begin; token < job.rows.end; ++token) {
    for (int64_t index = 0; index < count; ++index) {
      const T *a = left.value[token] + index * rows * depth, *b = right.value[token] + index * depth * columns;
      T* const c = job.result[token] + index * rows * columns;
      if (!job.call.backward) {
        multiply_dense(kernels, {rows, columns, depth, a, depth, 1, b, 0, 0, c, columns, nullptr, 0}, packed);
        continue;
      }
      if (job.call.operands[0].gradient) {  // c bᵀ
        for (int64_t first = 0; first < depth; first += kLine<T>) {
          kernels.pack_transposed(packed + first * columns, b + first * columns, Format::kNative,
                                  std::min<int64_t>(kLine<T>, depth - first), columns);
        }
        T* const sum = left.sum[token] + index * rows * depth;
        kernels.multiply(
            {rows, depth, columns, c, columns, 1, packed, columns * kLine<T>, kLine<T>, sum, depth, sum, depth});
      }
      if (job.call.operands[1].gradient) {  // aᵀ c
        T* const sum = right.sum[token] + index * depth * columns;
        multiply_dense(kernels, {depth, columns, rows, a, 1, depth, c, 0, 0, sum, columns, sum, columns}, packed);
      }
    }
  }
}

template <class T>
void convolve(const CallJob<T>& job, const Kernels<T>& kernels, const step::Convolution& sizes, std::byte* scratch) {
  const Convolver<T> convolver(kernels, sizes, job.call.backward, scratch);
  const auto &image = job.operands[0], &weight = job.operands[1];
  const auto bias = job.operands.size() > 2 ? job.operands[2] : typename CallJob<T>::Operand{};
  for (int64_t row = job.rows.begin; row < job.rows.end; ++row) {
    job.call.backward ? convolver.backward(image.value[row], weight.value[0], job.result[row], image.sum[row],
                                           weight.sum[0], bias.sum[0])
                      : convolver.forward(image.value[row], weight.value[0], bias.value[0], job.result[row]);
  }
}

template <class T>
void call_aten(const CallJob<T>& job) {
  const AsInNewThread guard;
  Tensors operands, sums;
  for (size_t index = 0; index < job.operands.size(); ++index) {
    const step::AtenCall::Operand& operand = job.call.operands[index];
    const int64_t units = c10::multiply_integers(operand.shape);
    const auto [value, sum] = job.operands[index];
    const auto flat = [units](T* data) { return at::from_blob(data, {units}, c10::CppTypeToScalarType<T>::value); };
    operands.push_back(operand.rows ? copy_of_rows(value, job.rows, units) : flat(value[0]));
    sums.push_back(operand.gradient      ? operands.back().new_zeros(operands.back().sizes())
                   : operand.sums_weight ? flat(sum[0])
                                         : Tensor());
  }
  if (!job.call.backward) return copy_to_rows(job.result, job.rows, run_aten_call(job.call, operands));
  const Tensor gradient = copy_of_rows(job.result, job.rows, result_units(job.call));
  add_aten_gradients(job.call, operands, gradient, sums);
  for (size_t index = 0; index < sums.size(); ++index) {
    if (!job.call.operands[index].gradient) continue;
    const PartRows<T>& rows = job.operands[index].sum;
    copy_to_rows(rows, job.rows, sums[index].add_(copy_of_rows(rows, job.rows, sums[index].size(1))));
  }
}

template void convolve(const CallJob<float>&, const Kernels<float>&, const step::Convolution&, std::byte*);
template void convolve(const CallJob<double>&, const Kernels<double>&, const step::Convolution&, std::byte*);
template void multiply_matrices(const CallJob<float>&, const Kernels<float>&, const step::Matmul&, std::byte*);
template void multiply_matrices(const CallJob<double>&, const Kernels<double>&, const step::Matmul&, std::byte*);
template void call_aten(const CallJob<float>&);
template void call_aten(const CallJob<double>&);

}  // namespace torch_rnn::cpu
