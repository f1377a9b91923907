"""Calls of the fused operator. It takes its random masks as arguments, so every device and dtype gets the same ones."""

import random
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_rnn.check._comparison import Comparison, fixed_like

CELLS = ["lstm", "gru", "rnn", "indrnn"]

# The features that one kernel decides on as it runs, and those that select another kernel or product.
AT_RUN_TIME = ["layers", "dropout", "no bias", "bidirectional", "reverse", "lengths", "packed", "mask", "reset"]
AT_RUN_TIME += ["zoneout", "zoneout_mask", "recurrent_mask", "return_states", "no output"]
CUSTOM_RULES = ["activations", "peephole", "input_forget"]
TWO_PRODUCTS = ["proj_size", "reset before"]
WITH_KINKS = ["clip", "relu"]  # where rounding alone can change a gradient, so they are checked in float32 and above

OF_CUDNN = {"layers", "dropout", "no bias", "bidirectional", "lengths", "packed", "no output", "proj_size", "relu"}
OF_ONE_CELL = {"peephole": "lstm", "input_forget": "lstm", "proj_size": "lstm", "reset before": "gru", "relu": "rnn"}
RIVALS = [("bidirectional", "reverse"), ("lengths", "packed"), ("zoneout_mask", "zoneout")]  # the first prevails


def features_of(backend: str, cell: str) -> list[str]:
    listed = [*AT_RUN_TIME, "layer_norm", *CUSTOM_RULES, *TWO_PRODUCTS, *WITH_KINKS]
    if backend == "cudnn":
        listed = [name for name in listed if name in OF_CUDNN]
    return [name for name in listed if OF_ONE_CELL.get(name, cell) == cell]


def cells_of(backend: str) -> list[str]:
    return CELLS[:3] if backend == "cudnn" else CELLS


def one_for_each_kernel(backend: str, cell: str) -> Iterator[list[str]]:
    """For each kernel of the cell, two sets of features that between them have all that it decides on as it runs."""
    known, seen = features_of(backend, cell), []
    together = ["dropout", "mask", "reset", "recurrent_mask"]
    first = [*together, "bidirectional", "lengths", "zoneout_mask", "return_states"]
    second = [*together, "reverse", "packed", "zoneout", "no bias"]
    for norm in ([], ["layer_norm"]):
        for rules in ([], CUSTOM_RULES):
            for products in ([], TWO_PRODUCTS):
                for rest in (first, second):
                    chosen = [name for name in (*norm, *rules, *products, *rest) if name in known]
                    if "input_forget" in chosen and rest is first:
                        chosen.remove("input_forget")  # so that the forget gate's peephole is used once
                    if chosen not in seen:
                        seen.append(chosen)
                        yield chosen


def drawn_features(backend: str, cell: str, seed: int) -> list[str]:
    draw = random.Random(seed)
    return [name for name in features_of(backend, cell) if name not in WITH_KINKS and draw.random() < 0.35]


class Case(Comparison):
    """Each feature is sure to bear on the results: see `_add_flags`."""

    steps = 4

    def __init__(
        self, backend: str, cell: str, features: Collection[str], hidden: int, rows: int = 3, seed: int = 0
    ) -> None:
        self.backend, self.seed, self.features = backend, seed, set(features)
        self.features -= {loser for winner, loser in RIVALS if winner in features}
        torch.manual_seed(seed)
        self.options = options = self._options_for(cell, hidden)
        inputs = 40 if seed % 2 else 7
        listed = {name: value for name, value in options.items() if name != "return_output"}
        _, shapes = torch.ops.torch_rnn._list_weights(inputs, hidden, **listed)
        sides, layers, size = 1 + options["bidirectional"], options["num_layers"], options["proj_size"] or hidden
        states = [(layers * sides, rows, size), (layers * sides, rows, hidden)][: 2 if cell == "lstm" else 1]
        self.states = len(states)

        self.constants: dict[str, Tensor] = {}
        positions = self._add_lengths(rows)
        self._add_flags("mask", positions, 0.75)
        self._add_flags("reset", positions, 0.2)
        self._add_flags("zoneout_mask", [layers * sides, *positions, size], 0.3)
        self._add_factors("recurrent_mask", "recurrent_mask", [layers * sides, rows, size])
        self._add_factors("dropout", "dropout_mask", [layers - 1, *positions, sides * size])
        weights = [torch.randn(shape) * (shape[1] ** -0.5 if len(shape) == 2 else 0.5) for shape in shapes]
        tensors = torch.randn(*positions, inputs), *map(torch.randn, states), *weights
        self.values = [each.bfloat16() for each in tensors]

    def _options_for(self, cell: str, hidden: int) -> dict[str, Any]:
        has = self.features.__contains__
        flags = ["bidirectional", "reverse", "layer_norm", "peephole", "input_forget", "return_states"]
        smooth = ["Sigmoid", "Softsign", "ScaledTanh(0.9, 1.1)"]
        activations = {"lstm": smooth, "gru": smooth[:2]}.get(cell, smooth[2:])
        return {name: has(name) for name in flags} | {
            "cell": cell,
            "num_layers": 1 + (has("layers") or has("dropout")),
            "bias": not has("no bias"),
            "proj_size": hidden * 2 // 3 * has("proj_size"),
            "reset_after": not has("reset before"),
            "zoneout": 0.25 * has("zoneout"),
            "activations": ", ".join(activations) * has("activations"),
            "clip": 0.8 if has("clip") else None,
            "nonlinearity": "relu" if has("relu") else "tanh",
            "return_output": not has("no output"),
        }

    def _add_lengths(self, rows: int) -> list[int]:
        """Returns the shape of the input's positions. The first two rows are whole, and the last is short."""
        lengths = torch.randint(self.steps + 1, [rows])
        lengths[-1], lengths[:2] = 2, self.steps
        if "lengths" in self.features:
            self.constants["lengths"] = lengths
        if "packed" not in self.features:
            return [self.steps, rows]
        sizes = (torch.arange(self.steps)[:, None] < lengths.clamp(min=1)).sum(1)
        self.constants |= {"batch_sizes": sizes, "sorted_indices": torch.arange(rows).roll(1)}
        return [int(sizes.sum())]

    def _add_flags(self, name: str, shape: list[int], rate: float) -> None:
        """Row 0 runs every step and is reset at step 2. Row 1 is reset at step 0, skips step 1, and runs on."""
        if name not in self.features:
            return
        self.constants[name] = flags = torch.rand(shape) < rate
        pattern = {"mask": [[1, 1, 1, 1], [1, 0, 1, 1]], "reset": [[0, 0, 1, 0], [1, 0, 0, 0]]}.get(name, [])
        steps = flags.split(self.constants["batch_sizes"].tolist()) if pattern and len(shape) == 1 else flags
        for row, values in enumerate(pattern[: len(steps[0])]):
            for step, value in zip(steps, values, strict=True):
                step[row] = value

    def _add_factors(self, feature: str, name: str, shape: list[int]) -> None:
        if feature in self.features:
            self.constants[name] = 1.25 * (torch.rand(shape) < 0.75)

    def __str__(self) -> str:
        sizes = [list(each.shape) for each in self.values[:2]]
        return f"{self.options['cell']} with {sorted(self.features)}, input and h {sizes}, seed {self.seed}"

    def run(self, backend: str, device: str, dtype: torch.dtype) -> list[Tensor]:
        sources = [each.to(device, dtype, copy=True).requires_grad_() for each in self.values]
        on_host = ["batch_sizes", *["lengths"] * ("bidirectional" in self.features)]  # lengths may be on either
        constants = {
            name: each if name in on_host else each.to(device, dtype if each.is_floating_point() else None)
            for name, each in self.constants.items()
        }
        x, hx, weights = sources[0], sources[1 : 1 + self.states], sources[1 + self.states :]
        results = torch.ops.torch_rnn._scan(x, hx, weights, backend=backend, **constants, **self.options)
        results = [each for each in results if each.numel() > 0]
        seeds = [fixed_like(each) for each in results]
        return [*results, *torch.autograd.grad(results, sources, seeds, materialize_grads=True)]
