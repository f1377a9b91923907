"""The emulator's library, and the switches and counters of `Controls` in hardware.h."""

import contextlib
import ctypes
import os

from support import ROOT

FLAVOUR = "sanitized" if "asan" in os.environ.get("LD_PRELOAD", "") else "plain"
LIBRARY = str(ROOT / "build/emulator" / FLAVOUR / "libtorch_rnn_cuda.so")
COUNTERS = ("launches", "cooperative_launches", "mmas", "waits", "small_launches", "blas_setups", "products")


class Device(ctypes.Structure):
    _fields_ = (
        ("processors", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("has_tensor_cores", ctypes.c_bool),
        ("can_launch_teams", ctypes.c_bool),
        ("has_kernels", ctypes.c_bool),
        ("has_bfloat16", ctypes.c_bool),
        ("workspace_bytes", ctypes.c_int),
        ("patience", ctypes.c_int),
    )


class Controls(ctypes.Structure):
    _fields_ = (
        ("device", Device),
        ("seed", ctypes.c_int),
        ("capturing", ctypes.c_bool),
        ("spoils_mma", ctypes.c_bool),
        ("fails_launches", ctypes.c_bool),
        ("skipped_file", ctypes.c_char_p),
        ("skipped_line", ctypes.c_int),
        ("planted_fault", ctypes.c_int),
        *((name, ctypes.c_int64) for name in COUNTERS),
    )


def device(processors, kibibytes, is_sm_80=True, can_launch_teams=True, has_kernels=True):
    return Device(processors, kibibytes << 10, is_sm_80, can_launch_teams, has_kernels, is_sm_80, 256, 1 << 12)


CARDS = {"H100": device(132, 227), "T4": device(40, 64, is_sm_80=False), "uncovered": device(40, 64, has_kernels=False)}


def controls_of(library):
    find = ctypes.CDLL(str(library)).emulator_controls
    find.restype = ctypes.POINTER(Controls)
    return find().contents


controls = controls_of(LIBRARY)


@contextlib.contextmanager
def controlled(controls=controls, **values):
    """Within this the counters start at zero, and these fields have other values."""
    before = Controls.from_buffer_copy(controls)
    for name, value in (dict.fromkeys(COUNTERS, 0) | values).items():
        setattr(controls, name, value)
    try:
        yield controls
    finally:
        ctypes.pointer(controls)[0] = before
