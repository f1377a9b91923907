// Streams numbers through a stored plan with one input feature, such as that of examples/denoiser.py. No Python.
// Usage: stored FILE SAMPLE...    A sample of "nan" counts as lost, and is skipped.
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <torch_rnn/plan.h>

#include <iostream>

int main(int count, char** arguments) try {
  if (count < 2) throw std::invalid_argument("usage: stored FILE SAMPLE...");
  torch_rnn::Stream stream = torch_rnn::Plan::load(arguments[1]).stream();
  const at::Tensor output = at::empty({1, 1});
  for (int index = 2; index < count; ++index) {
    const at::Tensor sample = at::full({1, 1}, std::stof(arguments[index]));
    stream({.inputs = sample, .mask = sample[0].isfinite(), .out = output});
    std::cout << output.item<float>() << '\n';
  }
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
