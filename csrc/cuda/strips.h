// A gather as the strips of kernels/page.h.
#pragma once

#include <vector>

#include "cuda/kernels/page.h"
#include "step/step.h"

namespace torch_rnn::cuda {

// What one section does.
struct Strips {
  std::vector<Strip> list;
  int targets = 0, most_terms = 1;
};

// Access 0 is the gather's result, and `sources` has that of each run, or 0 for none. Backward, a unit that was taken
// several times sums its terms, which takes further sections if they are not evenly spaced.
std::vector<Strips> strips_of(const step::Gather& gather, const std::vector<uint16_t>& sources);

}  // namespace torch_rnn::cuda
