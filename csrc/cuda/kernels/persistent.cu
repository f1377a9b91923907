// Instantiates the persistent kernels, apart from the others so that the two files compile side by side.
#include <stdexcept>

#include "cuda/kernels/resident_backward.h"
#include "cuda/kernels/resident_forward.h"

namespace torch_rnn::cuda {
namespace {

using Kernel = void (*)(Sequence);

template <class AnyResident>
TORCH_RNN_LONE_KERNEL(kPersistentThreads)
persistent_kernel(TORCH_RNN_IN_PLACE const Sequence sequence) {
  AnyResident(sequence).run();
}

template <class Cell, class Rules, bool kNormalizes, Math kMath = Math::kAny>
Kernel kernel_for(bool backward) {
  return backward ? persistent_kernel<ResidentBackward<Cell, Rules, kNormalizes, kMath>>
                  : persistent_kernel<ResidentForward<Cell, Rules, kNormalizes, kMath>>;
}

template <class Cell, bool kIsCustom, bool kNormalizes>
Kernel kernel_in(Math math, bool backward) {
  if constexpr (kIsCustom) {
    return kernel_for<Cell, CustomRules<float>, kNormalizes>(backward);
  } else if constexpr (kNormalizes || Cell::kShape.recurrent_gates == 0) {
    return kernel_for<Cell, StandardRules, kNormalizes>(backward);
  } else {  // torch.nn's layers have a kernel for each precision
    switch (math) {
      case Math::kFloat16: return kernel_for<Cell, StandardRules, false, Math::kFloat16>(backward);
      case Math::kBFloat16: return kernel_for<Cell, StandardRules, false, Math::kBFloat16>(backward);
      case Math::kTf32: return kernel_for<Cell, StandardRules, false, Math::kTf32>(backward);
      default: return kernel_for<Cell, StandardRules, false, Math::kExact>(backward);
    }
  }
}

// The persistent kernel of the cell that begins with this pointwise kernel, or null.
template <class Other>
Kernel kernel_of(Other /*first*/, const Sequence& /*sequence*/) {
  return nullptr;
}

template <class Cell, Stage kStage, bool kIsCustom>
Kernel kernel_of(GatedStage<Cell, kStage, kIsCustom> /*first*/, const Sequence& sequence) {
  if constexpr (Cell::kShape.link == Link::kProduct) {
    return nullptr;
  } else if constexpr (Cell::kShape.states > 1) {  // the LSTM's norm is part of its type
    return kernel_in<Cell, kIsCustom, Cell::kShape.link == Link::kNormalize>(sequence.math, sequence.backward);
  } else {
    return sequence.sides[0].step.vectors[kGainIh] != nullptr
               ? kernel_in<Cell, kIsCustom, true>(sequence.math, sequence.backward)
               : kernel_in<Cell, kIsCustom, false>(sequence.math, sequence.backward);
  }
}

template <class... First>
Kernel kernel_among(step::List<First...> /*kernels*/, const Sequence& sequence) {
  const Kernel kernels[]{kernel_of(First{}, sequence)...};
  if (kernels[sequence.kernel] == nullptr) throw std::logic_error("there is no persistent kernel for this step");
  return kernels[sequence.kernel];
}

}  // namespace

void launch_sequence(const Sequence& sequence) {
  const Tiling& tiling = sequence.tiling;
  const Grid grid{tiling.members, tiling.teams * sequence.directions, tiling.threads, tiling.shared_bytes,
                  tiling.cooperative};
  launch(kernel_among(step::CompiledKernels{}, sequence), grid, sequence);
}

Device current_device() { return describe_device(kernel_for<Rnn<true>, StandardRules, false>(false)); }

}  // namespace torch_rnn::cuda
