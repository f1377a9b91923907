"""Kernels with small faults: a second build of the precompiled ones, and changes to generated source."""

import contextlib
import functools
from dataclasses import replace
from pathlib import Path

import emulated

from build_support import cuda, ninja

DIRECTORY = Path("build/emulator/faulty")

# The file, an expression in it, and what that becomes.
FAULTS = {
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

# In the library of the generated kernels. The last word is a transport in which the fault bites.
GENERATED_FAULTS = {
    "a reset leaves the states alone": ("team.h", "is_reset[element % kRows] ? 0", "false ? 0", "block"),
    "a skipped step changes the states": ("team.h", "? next : previous", "? next : next", "block"),
    "a reset comes a step late": ("team.h", "(pass.rises ? 1 : 0)", "0", "block"),
    "the last tile is left out": ("team.h", "(kTiles * kTileRows) + 1", "(kTiles * kTileRows)", "grid"),
    "a reset at step 0 is lost": ("tensors.h", "!= 0) values[e] = 0", "!= 0) {}", "block"),
    "a skipped step has a gradient": ("tensors.h", "is_active ? values[e] : 0", "values[e]", "block"),
    "rows beyond the batch are summed": ("tensors.h", "if (pass.has_row[e % kRows] && flags", "if (flags", "block"),
    "the ring is a step short": ("tensors.h", "wait_for_copies<kAhead - 1>", "wait_for_copies<kAhead>", "block"),
    "half a word is mistaken": ("tensors.h", "% 4 * 8;", "% 2 * 8;", "block"),
    "padding is multiplied": ("messages.h", "byte < kRoom", "false", "block"),
    "a buffer has no second copy": ("messages.h", "team.turn % kCopies * kRoom", "0", "cluster"),
    "a barrier's parity stands still": ("messages.h", "team.turn / kCopies % 2", "0", "cluster"),
    "a barrier expects too little": (
        "messages.h",
        "(barrier(team.turn), kBytes)",
        "(barrier(team.turn), 16)",
        "cluster",
    ),
    "nobody looks at the tags": ("messages.h", "return stale == 0", "return true", "grid"),
    "a member is silent": (
        "messages.h",
        "TaggedWord{team.turn + 1}",
        "TaggedWord{member() == 1 ? 0 : team.turn + 1}",
        "grid",
    ),
    "teams share an exchange": ("messages.h", "* arguments.teams + team_index()", "* arguments.teams", "grid"),
    "a member's term is lost": ("products.h", "UNROLL for (int term = 0;", "for (int term = 1;", "cluster"),
    "a warp's sums are lost": ("column_sums.h", "int other = 1", "int other = 2", "block"),
}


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
        for each in cuda.emulated_kernel_objects(DIRECTORY)
    ]
    ninja.build(
        DIRECTORY / "build.ninja",
        cuda.on_emulator(DIRECTORY / cuda.LIBRARY_NAME, objects, Path("build/emulator/plain")),
    )
    return str((DIRECTORY / cuda.LIBRARY_NAME).resolve())


@contextlib.contextmanager
def planted(fault, **values):
    """Like `emulated.controlled`, on the faulty precompiled kernels. None plants no fault."""
    number = 0 if fault is None else 1 + list(ALL_FAULTS).index(fault)
    with emulated.set_up(library=library()), emulated.controlled(planted_fault=number, **values) as counts:
        yield counts


def planted_in_generated(fault, **values):
    """The same for the generated kernels."""
    name, right, wrong, _ = GENERATED_FAULTS[fault]

    def compile(files, usual):
        assert files[name].count(right) == 1, f"{name} no longer has '{right}' once"
        is_used = "KERNEL(idle" not in files["kernel.cu"] and ("KERNEL(" in files["kernel.cu"]) != ("sums" in name)
        return usual(files | {name: files[name].replace(right, wrong)} if is_used else files)

    return emulated.compiling(fault, compile, **values)
