"""What nvcc made of the precompiled kernels, and the emulator's tensor cores beside CuTe. `make cuda` runs these."""

import re
import subprocess
from pathlib import Path

import pytest

from build_support import cuda, ninja
from build_support.package import require_torch

OBJECTS = Path("build/objects")
ARCHITECTURES = ["80", "90"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_interpreter_neither_spills_nor_has_atomics(architecture):
    """Its stack frame is that of CUDA's sine and cosine, for huge arguments."""
    entry = rf"entry function '(\w+interpreter_kernel\w+)' for 'sm_{architecture}'\n.*for \1\n.*frame, (.*)\n"
    spills = [text for _, text in re.findall(entry, (OBJECTS / "interpreter.log").read_text())]
    assert spills == ["0 bytes spill stores, 0 bytes spill loads"] * 2
    assert not re.search(r"\b(atom|red)\.", (OBJECTS / f"interpreter.compute_{architecture}.ptx").read_text())


def test_the_emulators_mma_and_ldmatrix_have_cutes_layouts():
    directory = Path("build/emulator/plain")
    objects = [cuda.cute_program(directory, cuda.find_nvcc(require_torch()))]
    program = cuda.on_emulator(directory / "cute_layouts", objects, directory, is_shared=False)
    ninja.build(directory / "cute_layouts.ninja", program)
    compared, wrong = map(int, subprocess.check_output([directory / "cute_layouts"]).split())
    assert (compared, wrong) == (3 * 128 + 2 * 256, 0)
