// Trains an LSTM to delay a signal by one step, then freezes it and streams a signal frame by frame. No Python.
// Usage: streaming [FILE]    With a file, it also stores the plan.
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <torch_rnn/plan.h>

#include <iostream>

int main(int count, char** arguments) try {
  constexpr int64_t kHidden = 16, kSteps = 20;
  const torch_rnn::LayerOptions lstm{.cell = "lstm", .proj_size = 1};
  std::vector<at::Tensor> weights;
  for (const torch_rnn::WeightSpec& weight : torch_rnn::list_weights(lstm, 1, kHidden)) {
    weights.push_back(at::randn(weight.shape).mul(0.3).set_requires_grad(true));
  }

  for (int update = 0; update <= 1000; ++update) {
    const at::Tensor signal = at::randn({kSteps, 32, 1});
    const at::Tensor output = torch_rnn::run_layer(lstm, signal, {}, weights).front();
    const at::Tensor loss = output.slice(0, 1).sub(signal.slice(0, 0, -1)).square().mean();
    loss.backward();
    for (at::Tensor& weight : weights) {
      weight.detach().sub_(weight.grad(), 0.2);
      weight.mutable_grad().reset();
    }
    if (update % 250 == 0) std::cout << "loss " << loss.item<float>() << '\n';
  }

  const torch_rnn::Plan plan(lstm, weights, {.batch_size = 1, .max_steps = kSteps});
  if (count > 1) plan.save(arguments[1]);
  torch_rnn::Stream stream = plan.stream();
  const at::Tensor signal = at::randn({kSteps, 1, 1}), streamed = at::empty({kSteps, 1, 1});
  for (int64_t step = 0; step < kSteps; ++step) stream(signal[step], streamed[step]);
  const at::Tensor whole = torch_rnn::run_layer(lstm, signal, {}, weights).front();
  std::cout << "the stream differs from the layer by " << streamed.sub(whole).abs().max().item<float>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
