"""Measures the tables and draws the charts of docs/performance.md. Run nothing else meanwhile."""

import argparse
import contextlib
import io
import re
from collections.abc import Callable

import torch

from benchmarks import busy, cliffs, int8, layers, loops, options, peers, permute, scans, stress, sweep, timing

# Each prints what stands between its two marks in the page.
SECTIONS: dict[str, Callable[[int], None]] = {
    "machine": lambda _: print(timing.machine()),
    "layers": layers.print_layers,
    "sweep": sweep.print_sweep,
    "precisions": cliffs.print_precisions,
    "steps": cliffs.print_steps,
    "limits": cliffs.print_limits,
    "silence": cliffs.print_silence,
    "busy": busy.print_busy,
    "plans": peers.print_plans,
    "frames": peers.print_frames,
    "int8": int8.print_int8,
    "options": options.print_options,
    "zoneout": options.print_zoneout,
    "loops": loops.print_loops,
    "scans": scans.print_scans,
    "compiled-scans": scans.print_compiled_scans,
    "jax-scans": scans.print_jax_scans,
    "scan-costs": scans.print_scan_costs,
    "growth": stress.print_growth,
    "recompute": stress.print_recompute,
    "crowding": stress.print_crowding,
    "vanishing": stress.print_vanishing,
    "permute": permute.print_permute,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"sections must be among {', '.join(SECTIONS)}, got {', '.join(unknown)}")
    page = timing.DOCS / "performance.md"
    for name in arguments.sections or SECTIONS:
        torch.set_num_threads(arguments.threads)
        torch.manual_seed(0)
        with contextlib.redirect_stdout(io.StringIO()) as table:
            SECTIONS[name](arguments.rounds)
        print(f"{name}\n\n{table.getvalue()}", flush=True)
        before, _, after = re.split(rf"<!-- (?:end of )?{name} -->", page.read_text(encoding="utf-8"))
        page.write_text(
            f"{before}<!-- {name} -->\n{table.getvalue().strip()}\n<!-- end of {name} -->{after}", encoding="utf-8"
        )


if __name__ == "__main__":
    main()
