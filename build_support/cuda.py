"""The CUDA library: for GPUs with nvcc, and for the emulator with the host compiler."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from build_support import architectures, libraries, ninja
from build_support.compiler import compiler
from build_support.ninja import Binary, Object
from build_support.torch_location import Torch

LIBRARY_NAME = "libtorch_rnn_cuda.so"
KERNELS = [Path(f"csrc/cuda/kernels/{name}.cu") for name in ("launchers", "interpreter")]
EMULATOR = Path("tests/emulator")
EMULATOR_FLAGS = [*libraries.FLAGS, "-O1", f"-I{EMULATOR}", "-x", "c++"]
CUTLASS = "nvidia-cutlass==4.2.0.0"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")


@dataclass(frozen=True)
class GpuBuild:
    objects: list[Object]
    notes: list[str]  # what is left out, and why


def find_nvcc(torch: Torch) -> Path | None:
    """The toolkit's, or else PyPI's, which lies beside the CUDA libraries that torch brought."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    places.append(f"{torch.root.parent}/nvidia/cu{torch.cuda_major}/bin/nvcc")
    return next((Path(found).resolve() for place in places if (found := shutil.which(place))), None)


def host_compiler_flags() -> list[str]:
    """nvcc takes the bare compiler. CXX may have a launcher before that, and flags after it."""
    program, *flags = [word for word in compiler() if Path(word).name not in LAUNCHERS]
    # nvcc splits a value at its commas. The language standard is its own option.
    kept = [flag.replace(",", r"\,") for flag in flags if not flag.startswith("-std=")]
    return ["-ccbin", program, *(f"-Xcompiler={flag}" for flag in kept)]


def _obstacle(nvcc: Path | None, torch: Torch) -> str | None:
    if torch.cuda is None:
        return "this torch was built without CUDA"
    if nvcc is None:
        return "nvcc was not found; set CUDA_HOME"
    # The library links the CUDA runtime that torch has loaded.
    release = re.search(r"release (\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    if release is None or release[1] != torch.cuda_major:
        return f"torch uses CUDA {torch.cuda}, and {nvcc} is of another major version"
    return None


def runtime_object(directory: Path, torch: Torch, nvcc: Path) -> Object:
    return libraries.torch_object(
        libraries.CUDA_PLATFORM / "runtime.cpp", directory, torch, "-isystem", str(nvcc.parents[1] / "include")
    )


def plan_gpu_build(directory: Path, torch: Torch) -> GpuBuild:
    """Has objects if a GPU is visible, TORCH_CUDA_ARCH_LIST is set or FORCE_CUDA is 1, and nvcc can serve one."""
    forced, nvcc = os.environ.get("FORCE_CUDA"), find_nvcc(torch)
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or architectures.visible()
    if forced == "0" or not (listed or forced == "1"):
        return GpuBuild([], [])
    obstacle = _obstacle(nvcc, torch)
    if obstacle or nvcc is None:
        return GpuBuild([], [str(obstacle)])
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
    targets, notes = architectures.choose(listed or architectures.DEFAULT, known)
    if not targets:
        return GpuBuild([], notes)
    flags = ["-std=c++20", "-O3", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    flags += [
        "-Icsrc",
        f"-I{libraries.PUBLIC_HEADERS}",
        f"-I{libraries.CUDA_PLATFORM}",
        *host_compiler_flags(),
        *targets,
    ]
    flags += ["-Xptxas=-v", "--keep", f"--keep-dir={directory}"]  # the report and the code, for `make cuda` to check
    kernels = [Object(source, directory / f"{source.stem}.o", flags, nvcc, keeps_log=True) for source in KERNELS]
    return GpuBuild([*kernels, runtime_object(directory, torch, nvcc)], notes)


def gpu_library(library: Path, objects: list[Object], torch: Torch) -> Binary:
    toolkit = Path(objects[0].tool or "").parents[1]
    folders = [f"-L{folder}" for folder in (torch.root / "lib", toolkit / "lib64", toolkit / "lib")]
    cudart = f"-l:libcudart.so.{torch.cuda_major}"  # PyPI's has no shorter name
    return Binary(library, objects, [*folders, "-lc10_cuda", "-lc10", cudart])


def install_nvcc_if_missing(torch: Torch) -> None:
    if find_nvcc(torch) is None and torch.cuda is not None:
        requirement = f"cuda-toolkit[nvcc,crt,nvvm,cccl]=={torch.cuda}.*"
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", requirement], check=True)


def cute_program(directory: Path, nvcc: Path) -> Object:
    """The test of the emulator against CuTe. Fetches CuTe's headers alone into this environment."""
    folder = Path(sys.prefix, "share", CUTLASS.replace("==", "-"))
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={folder}", CUTLASS]
        subprocess.run(install, check=True)
    toolkit = nvcc.parents[1] / "include"
    headers = [f"-isystem{each}" for each in (folder / "cutlass_library/source/include", toolkit, toolkit / "cccl")]
    return Object(EMULATOR / "cute_layouts.cpp", directory / "cute_layouts.o", [*EMULATOR_FLAGS, *headers])


def emulated_kernel_objects(directory: Path, *flags: str) -> list[Object]:
    return [Object(source, directory / f"{source.stem}.o", [*EMULATOR_FLAGS, *flags]) for source in KERNELS]


def emulator_objects(directory: Path, torch: Torch, *flags: str) -> list[Object]:
    """The hardware, and the stand-ins for NVIDIA's libraries. These have the headers that come with PyPI's torch."""
    folders = sorted(torch.root.parent.glob("nvidia/*/include"))
    if not any((folder / "cuda.h").exists() for folder in folders):
        sys.exit("The emulator needs a torch with CUDA, as PyPI has it, for the headers that come with that.")
    flags = ("-O2", *(f"-isystem{folder}" for folder in folders), *flags)
    names = ("fibers", "memory", "arithmetic", "driver", "cublas")
    return [Object(EMULATOR / f"{name}.cpp", directory / f"{name}.o", [*EMULATOR_FLAGS, *flags]) for name in names]


def faulty_program(directory: Path, *flags: str) -> Object:
    """The emulator's own test program."""
    return Object(EMULATOR / "faulty_kernels.cpp", directory / "faulty_kernels.o", [*EMULATOR_FLAGS, *flags])


def sample_kernel(directory: Path) -> Object:
    """For clang-tidy, which can read the library of the generated kernels only in one of them."""
    flags = [*EMULATOR_FLAGS, f"-I{libraries.DEVICE_HEADERS}", "-include", str(EMULATOR / "device/hardware.h")]
    return Object(EMULATOR / "device/sample.cpp", directory / "sample.o", flags)


def on_emulator(path: Path, objects: list[Object], emulator: Path, *flags: str, is_shared: bool = True) -> Binary:
    """A binary that needs the emulator in this folder."""
    linked = [f"-L{emulator}", "-lemulator", f"-Wl,-rpath,$ORIGIN/{os.path.relpath(emulator, path.parent)}", *flags]
    return Binary(path, objects, linked, is_shared)


def build_emulator(directory: Path, torch: Torch) -> None:
    binaries = []
    for folder, flags in ((directory / "sanitized", SANITIZERS), (directory / "plain", [])):
        emulator = Binary(
            folder / "libemulator.so", emulator_objects(folder, torch, *flags), ["-Wl,-soname,libemulator.so", *flags]
        )
        users = [on_emulator(folder / LIBRARY_NAME, emulated_kernel_objects(folder, *flags), folder, *flags)]
        if flags:
            program = [faulty_program(folder, *flags)]
            users.append(on_emulator(directory / "faulty_kernels", program, folder, *flags, is_shared=False))
        binaries += [emulator, *(replace(each, needs=[emulator.path]) for each in users)]
    ninja.build(directory / "build.ninja", *binaries)
