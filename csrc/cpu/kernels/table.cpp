// Compiled once for each instruction set. The table is constant data, so loading the library runs none of this code.
#include "cpu/kernels/apart.h"
#include "cpu/kernels/packing.h"
#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/unpacked.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {

template <class T>
constexpr Kernels<T> kKernels{
    .lanes = kLanes<T>,
    .multiply = multiply<T>,
    .dot_products = dot_products<T>,
    .multiply_by_panels = multiply_by_panels<T>,
    .pack_transposed = pack_transposed<T>,
    .pack_row = pack_row<T>,
    .compiled = Compiled<T, step::CompiledKernels>::kTable,
    .normalize = normalize<T>,
    .normalize_backward = normalize_backward<T>,
    .interpret = interpret<T>,
    .reduce_groups = reduce_groups<T>,
    .gather_run = gather_run<T>,
    .write_row = write_row<T>,
    .add = add<T>,
};

extern constinit const KernelSet kKernelSet{kKernels<float>, kKernels<double>};

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
