"""A build of the emulator whose kernels have small faults. `Controls.planted_fault` switches one on."""

import contextlib
import functools
from dataclasses import replace
from pathlib import Path

import emulated

import torch_rnn
from build_support import cuda, ninja

DIRECTORY = Path("build/emulator/faulty")

# The file, an expression in it, and what that becomes.
FAULTS = {
    "a reset leaves c alone": ("resident_forward.h", "cut ? 0 : new_c", "new_c"),
    "a reset leaves the gradient of c alone": ("resident_backward.h", "h = c = 0", "h = 0"),
    "a skipped step changes c": ("resident_forward.h", "active ? unit.next[1] : c", "unit.next[1]"),
    "backward forgets recurrent dropout": (
        "resident_backward.h",
        "product_.sums().values[0] * keep_",
        "product_.sums().values[0]",
    ),
    "backward forgets zoneout's old h": ("resident_backward.h", "Base::share_of(share, whole_h)", "0"),
    "the GRU's biases get one gradient": (
        "resident_backward.h",
        "Base::kAdditive ? sums.bias_ih : sums.bias_hh",
        "sums.bias_ih",
    ),
    "an odd slice is left out": ("resident_product.h", "left == 1", "false"),
    "nobody looks at the tags": ("exchange.h", "(differences & 1) != 0", "false"),
    "the exchange has one buffer": ("exchange.h", "round_ % 2", "0"),
    "a member is silent": ("exchange.h", "(bits & ~1U) | tag()", "(bits & ~1U) | (block_x() == 1 ? 0 : tag())"),
    "a step's stride is derived from a row's": (
        "resident.h",
        "step_.output_strides[0]",
        "step_.rows * step_.output_strides[1]",
    ),
    "a reset leaves the states alone in a step": ("instructions.h", "row_.is_reset()", "false"),
    "a skipped step hands over what was there": ("instructions.h", "code == Code::kHandOver", "false"),
    "a product's bias is lost": ("token.h", "array.bias != nullptr", "false"),
    "an opening has the time of the step before": ("instructions.h", "index == round.turn", "false"),
    "a reset at step 0 is lost": ("chores.h", "chore.cleared[row] != 0", "false"),
}
FAULTS_OF_SCANS = {
    "a reset leaves a step's states alone": ("interpreter.cu", "job.reset != nullptr", "false"),
    "a skipped step leaves its output alone": ("routine.h", "mode == Access::kHandOver", "false"),
    "a bias in 16 bits is lost": ("routine.h", "value + widened(storage, bias_)", "value"),
    "erf is the identity": ("operate.h", "std::erf(x)", "x"),
    "a cumulative sum forgets the other lanes": ("teams.h", "(member() & distance) != 0", "false"),
    "a gather ignores its stride": ("groups.h", "index * strip.from_step", "0"),
}
ALL_FAULTS = FAULTS | FAULTS_OF_SCANS


@functools.cache
def library():
    sources = {path.name: path.read_text() for path in Path("csrc/cuda/kernels").iterdir()}
    for number, (name, right, wrong) in enumerate(ALL_FAULTS.values(), 1):
        assert sources[name].count(right) == 1, f"{name} no longer has '{right}' once"
        choice = f"(emulator::controls().planted_fault == {number} ? ({wrong}) : ({right}))"
        sources[name] = sources[name].replace(right, choice)
    folder = DIRECTORY / "cuda/kernels"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        if not (folder / name).exists() or (folder / name).read_text() != text:
            (folder / name).write_text(text)
    objects = [
        replace(each, source=folder / each.source.name, flags=[f"-I{DIRECTORY}", *each.flags, "-w"])
        for each in cuda.emulator_objects(DIRECTORY)[: len(cuda.KERNELS)]
    ]
    hardware = cuda.emulator_objects(Path("build/emulator/plain"))[len(cuda.KERNELS) : -1]
    ninja.build(DIRECTORY / "build.ninja", ninja.Binary(DIRECTORY / cuda.LIBRARY_NAME, [*hardware, *objects]))
    return str((DIRECTORY / cuda.LIBRARY_NAME).resolve())


@contextlib.contextmanager
def planted(fault, **values):
    """Like `emulated.controlled`, on the faulty kernels. None plants no fault."""
    number = 0 if fault is None else 1 + list(ALL_FAULTS).index(fault)
    torch_rnn._C._testing.load_emulated_kernels(library())
    try:
        with emulated.controlled(emulated.controls_of(library()), planted_fault=number, **values) as counts:
            yield counts
    finally:
        torch_rnn._C._testing.load_emulated_kernels(emulated.LIBRARY)
