"""Trains a character-level language model on torch_rnn and on torch.nn, from one start and on the same batches.

A cell that torch.nn lacks is trained beside the same cell in a plain loop.
"""

import argparse
import copy
import math
import statistics
import time
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import charset_normalizer
import torch
from torch import Tensor, nn
from tqdm import tqdm

import torch_rnn

WINDOW, BATCH, EMBEDDING, HIDDEN, LAYERS = 100, 32, 32, 128, 2
HELD_OUT_SHARE, MOST_HELD_OUT_WINDOWS = 0.1, 256
FEWEST_CHARACTERS, MOST_CHARACTERS = 2000, 20_000_000  # a minute of training reads far fewer
SAMPLE_LENGTH, SAMPLE_TEMPERATURE = 400, 0.7
CELLS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "slstm": partial(torch_rnn.SLSTM, num_heads=4),
    "mingru": torch_rnn.MinGRU,
    "minlstm": torch_rnn.MinLSTM,
    "sru": torch_rnn.SRU,
    "ligru": torch_rnn.LiGRU,
}


class LanguageModel(nn.Module):
    def __init__(self, cell: str, alphabet_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet_size, EMBEDDING)
        self.recurrent: Any = CELLS[cell](EMBEDDING, HIDDEN, LAYERS)
        self.readout = nn.Linear(HIDDEN, alphabet_size)

    def forward(self, characters: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        output, state = self.recurrent(self.embedding(characters), state)
        return self.readout(output), state

    def loss(self, windows: Tensor) -> Tensor:
        """In nats per character, for windows [WINDOW + 1, batch]."""
        return nn.functional.cross_entropy(self(windows[:-1])[0].flatten(0, 1), windows[1:].flatten())


class Trainee:
    def __init__(self, name: str, model: LanguageModel) -> None:
        self.name, self.model = name, model
        self.optimiser = torch.optim.Adam(model.parameters(), lr=4e-3, fused=True)
        self.step_seconds: list[float] = []

    def step(self, windows: Tensor) -> float:
        start = time.perf_counter()
        self.optimiser.zero_grad()
        loss = self.model.loss(windows)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimiser.step()
        value = loss.item()
        self.step_seconds.append(time.perf_counter() - start)
        return value


def make_trainees(model: LanguageModel, backend: str) -> list[Trainee]:
    """Ours and its rival, with equal weights."""
    twin = copy.deepcopy(model)
    if isinstance(model.recurrent, nn.RNNBase):
        rival, twin = Trainee("torch.nn", model), torch_rnn.convert(twin)
    else:
        rival, model.recurrent.backend = Trainee("loop", model), "loop"
    twin.recurrent.backend = backend
    return [Trainee("torch_rnn", twin), rival]


def split(characters: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the text to train on, and windows [WINDOW + 1, n] that are spread over the text and cut out of it."""
    windows = characters[: len(characters) // (WINDOW + 1) * (WINDOW + 1)].view(-1, WINDOW + 1)
    count = min(max(1, int(len(windows) * HELD_OUT_SHARE)), MOST_HELD_OUT_WINDOWS)
    held_out = torch.zeros(len(windows), dtype=torch.bool)
    held_out[(torch.arange(count) * 2 + 1) * len(windows) // (2 * count)] = True
    return windows[~held_out].flatten(), windows[held_out].t()


def train(trainees: list[Trainee], characters: Tensor, seconds: float, most_steps: int | None) -> None:
    """The trainees take turns step by step, so that both meet the same load on the machine."""
    all_windows = characters.unfold(0, WINDOW + 1, 1)
    start, steps, done = time.perf_counter(), 0, 0.0
    with tqdm(total=100, bar_format="{percentage:3.0f}%|{bar}| {elapsed}{postfix}", mininterval=0.5) as bar:
        while done < 1:
            windows = all_windows[torch.randint(len(all_windows), [BATCH])].t()
            losses = [f"{trainee.name} {trainee.step(windows):.3f}" for trainee in trainees]
            steps += 1
            done = min(1, steps / most_steps if most_steps else (time.perf_counter() - start) / seconds)
            bar.set_postfix_str(f"step {steps}, loss: {', '.join(losses)}", refresh=False)
            bar.update(int(100 * done) - bar.n)


def sample(model: LanguageModel, prompt: Tensor, alphabet: list[str]) -> str:
    written, state = prompt.tolist(), None
    for _ in range(SAMPLE_LENGTH):
        logits, state = model(prompt, state)
        prompt = torch.multinomial((logits[-1] / SAMPLE_TEMPERATURE).softmax(-1), 1)
        written.append(prompt.item())
    return "".join(alphabet[index] for index in written)


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return float(text)


def usable_device(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).device
    except (RuntimeError, AssertionError) as error:  # a torch without CUDA asserts
        raise argparse.ArgumentTypeError(f"cannot use {text}: {str(error).splitlines()[0]}") from error


def read_text(path: Path, encoding: str | None) -> str:
    """One letter or line ending is one character, however it was saved."""
    named: dict[str, Any] = {"cp_isolation": [encoding], "threshold": math.inf} if encoding else {}
    match = charset_normalizer.from_path(path.expanduser(), **named).best()
    if match is None:
        raise ValueError(f"it is not plain text{f' in {encoding}' if encoding else ''}; --encoding names an encoding")
    print(f"Reading {path} as {match.encoding}; --encoding names another.")
    return unicodedata.normalize("NFC", str(match).replace("\r\n", "\n").replace("\r", "\n"))[:MOST_CHARACTERS]


def read_arguments() -> tuple[argparse.Namespace, str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file; by default, Python's language reference")
    parser.add_argument("--encoding", help="the file's encoding, if it is not found by itself")
    parser.add_argument("--cell", type=str.lower, choices=CELLS, default="lstm")
    parser.add_argument("--seconds", type=positive, default=60, help="for both models together")
    parser.add_argument("--steps", type=positive, help="train for so many steps instead")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=usable_device, default=default, help="by default, a GPU if there is one")
    parser.add_argument("--backend", default="auto", help="torch_rnn's backend; by default it chooses")
    arguments = parser.parse_args()
    try:
        # Several topics share one text.
        text = (
            read_text(arguments.text, arguments.encoding)
            if arguments.text
            else "\n".join(dict.fromkeys(topics.values()))
        )
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: cannot read {arguments.text}: {error}\n")
    if len(text) < FEWEST_CHARACTERS:
        parser.exit(
            1, f"error: {arguments.text} is too short: it has {len(text)} characters, and needs {FEWEST_CHARACTERS}\n"
        )
    return arguments, text


def main() -> None:
    arguments, text = read_arguments()
    alphabet = sorted(set(text))
    indices = {character: index for index, character in enumerate(alphabet)}
    device = arguments.device
    training_text, held_out = (
        each.to(device) for each in split(torch.tensor([indices[character] for character in text]))
    )

    torch.manual_seed(0)
    trainees = make_trainees(LanguageModel(arguments.cell, len(alphabet)).to(device), arguments.backend)
    ours = trainees[0].model
    source = arguments.text or "Python's language reference"
    print(f"Text: {source}, {len(text):,} characters, {len(alphabet)} distinct.")
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"Model: {ours.recurrent}, on {place}.", flush=True)

    train(trainees, training_text, arguments.seconds, arguments.steps)
    # Afterwards, since on a GPU the first step times the backends.
    explanation = torch_rnn.explain(ours.recurrent, ours.embedding(held_out[:-1, :1].expand(-1, BATCH)))
    print(f"torch_rnn trained on its '{explanation.backend}' backend, because {explanation.reason}.")

    with torch.no_grad():
        print(f"\n{'':10} {'held-out loss':>14} {'ms per step':>12} {'characters/s':>13}")
        medians = [statistics.median(trainee.step_seconds) for trainee in trainees]
        for trainee, seconds in zip(trainees, medians, strict=True):
            loss = trainee.model.eval().loss(held_out)
            print(f"{trainee.name:10} {loss:14.4f} {seconds * 1e3:12.1f} {WINDOW * BATCH / seconds:13,.0f}")
        print(f"A whole training step is {medians[1] / medians[0]:.2f}× as fast with torch_rnn.")
        print(f"\nA sample, after 20 held-out characters:\n\n{sample(ours, held_out[:20, 0], alphabet)}")


if __name__ == "__main__":
    main()
