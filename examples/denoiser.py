"""Trains a small model that cleans a noisy tone, and streams all of it, input and output layers too, in one call.

python examples/denoiser.py [FILE]    also stores the plan, for examples/cpp/stored.cpp
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import torch_rnn

HIDDEN, WINDOW, BATCH, UPDATES, NOISE = 32, 100, 32, 150, 0.5


class Denoiser(nn.Module):
    """One step of the whole model."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(1, HIDDEN), nn.SiLU())
        self.gru = nn.GRUCell(HIDDEN, HIDDEN)
        self.decode = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 1))

    def initial_state(self, sample: Tensor) -> Tensor:
        return sample.new_zeros(sample.shape[0], HIDDEN)

    def forward(self, sample: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.gru(self.encode(sample), h)
        return self.decode(h), h


def tones(steps: int, batch: int) -> tuple[Tensor, Tensor]:
    """With noise and without, each [steps, batch, 1]."""
    pitch, phase = 0.1 + 0.2 * torch.rand(batch, 1), 2 * torch.pi * torch.rand(batch, 1)
    clean = torch.sin(torch.arange(steps).view(-1, 1, 1) * pitch + phase)
    return clean + NOISE * torch.randn_like(clean), clean


def microseconds_each(step: Callable[[Tensor], object], samples: Tensor) -> float:
    frames, start = samples.unbind(), time.perf_counter()
    for frame in frames:
        step(frame)
    return (time.perf_counter() - start) / len(frames) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?")
    file = parser.parse_args().file
    torch.manual_seed(0)
    cell = Denoiser()
    model, optimizer = torch_rnn.Scan(cell, backend="cpu"), torch.optim.Adam(cell.parameters(), 0.01)
    for _ in range(UPDATES):
        noisy, clean = tones(WINDOW, BATCH)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(noisy)[0], clean).backward()
        optimizer.step()

    noisy, clean = tones(2000, 1)
    plan = torch_rnn.Plan(model, example=(noisy, None))
    stream = plan.stream()
    cleaned = torch.stack([stream(sample) for sample in noisy])
    before, after = (nn.functional.mse_loss(each, clean) for each in (noisy, cleaned))
    print(f"mean squared error: {before:.3f} before, {after:.3f} after")

    h, out = cell.initial_state(noisy[0]), torch.empty(1, 1)
    with torch.inference_mode():
        print(f"a sample in torch: {microseconds_each(lambda sample: cell(sample, h), noisy):.1f} µs")
    print(f"a sample in the stream: {microseconds_each(lambda sample: stream(sample, out=out), noisy):.1f} µs")
    if file:
        torch.save(plan, file)


if __name__ == "__main__":
    main()
