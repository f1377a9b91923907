// The pages of a script with the addresses of one pass, on the GPU.
#pragma once

#include "cuda/products.h"
#include "cuda/script.h"

namespace torch_rnn::cuda {

class Book {
 public:
  // `arrays` are those of the script's buffers, and `like` has the storage dtype.
  Book(const Script& script, const std::vector<Array>& arrays, const Tensor& like);

  // With the pages and what they need, and nothing else.
  Interpretation open_at(const Script::Reading& reading) const;

 private:
  const Script& script_;
  Tensor memory_;
  std::vector<Page> pages_;
};

}  // namespace torch_rnn::cuda
