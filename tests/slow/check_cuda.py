"""What nvcc made of the kernels, and the emulator's tensor cores beside CuTe. `make cuda` runs these."""

import re
import subprocess
from pathlib import Path

import pytest

from build_support import cuda, ninja
from build_support.package import require_torch

OBJECTS = Path("build/objects")
ARCHITECTURES = ["80", "90"]


def is_main(kernel):
    """The kernels for the default activations. Those of the others call functions that are not inlined."""
    return "StandardRules" in kernel


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_main_kernels_neither_spill_nor_have_a_stack_frame(architecture):
    entry = rf"entry function '(\w+)' for 'sm_{architecture}'\n.*Function properties for \1\n(.*)\n"
    reports = [text for name, text in re.findall(entry, (OBJECTS / "persistent.log").read_text()) if is_main(name)]
    # Each way: torch.nn's three cells in four precisions, the IndRNN, and the four cells with norms.
    assert len(reports) == 2 * (3 * 4 + 1 + 4)
    assert {text.strip() for text in reports} == {"0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_with_a_product_uses_the_tensor_cores(architecture):
    kernels = (OBJECTS / f"persistent.compute_{architecture}.ptx").read_text().split(".entry ")[1:]
    with_product = [body for body in kernels if "3RnnILb1" not in body.partition("(")[0]]  # all but Rnn<true>
    assert len(with_product) == 2 * 3 * (4 + 3)
    every_shape = [("m16n8k16", "f16"), ("m16n8k16", "bf16"), ("m16n8k8", "tf32")]
    for body in with_product:
        math = int(re.search(r"MathE(\d)", body)[1])  # 3 is exact, and 4 is any
        shapes = set(re.findall(r"mma\.sync\.aligned\.(\w+)\.row\.col\.f32\.(\w+)", body))
        assert shapes == set(every_shape if math == 4 else every_shape[math : math + 1])
        assert ("ldmatrix" in body) == bool(shapes)
        assert not re.search(r"\b(atom|red)\.", body)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_interpreter_neither_spills_nor_has_atomics(architecture):
    """Its stack frame is that of CUDA's sine and cosine, for huge arguments."""
    entry = rf"entry function '(\w+interpreter_kernel\w+)' for 'sm_{architecture}'\n.*for \1\n *(\d+) bytes stack frame, (.*)\n"
    reports = re.findall(entry, (OBJECTS / "interpreter.log").read_text())
    assert [(int(frame) <= 72, spills) for _, frame, spills in reports] == [
        (True, "0 bytes spill stores, 0 bytes spill loads")
    ] * 2
    assert not re.search(r"\b(atom|red)\.", (OBJECTS / f"interpreter.compute_{architecture}.ptx").read_text())


def test_the_emulators_mma_and_ldmatrix_have_cutes_layouts():
    directory = Path("build/emulator/plain")
    objects = [cuda.cute_program(directory, cuda.find_nvcc(require_torch())), *cuda.emulator_objects(directory)[-3:-1]]
    ninja.build(directory / "cute_layouts.ninja", ninja.Binary(directory / "cute_layouts", objects, is_shared=False))
    compared, wrong = map(int, subprocess.check_output([directory / "cute_layouts"]).split())
    assert (compared, wrong) == (3 * 128 + 128 + 256, 0)
