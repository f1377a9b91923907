#pragma once

#include "step/step.h"

namespace torch_rnn::step {

// Raises a ValueError unless every index and width is right, and each part is written once before it is read. Engines
// rely on that, and check nothing themselves.
void check_step(const Step& step);

}  // namespace torch_rnn::step
