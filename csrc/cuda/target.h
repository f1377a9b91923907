#pragma once

#include <cstdint>

namespace torch_rnn::cuda {

// What a product with a step's matrix computes. The narrow side has one part, and the wide side the matrix's parts.
enum class Target : uint8_t { kWide, kNarrow, kMatrixGradient };

}  // namespace torch_rnn::cuda
