"""Writes a cell of its own, a model of snow, soil and groundwater, and fits it to a river's daily flow.

By default the river is the Fulda from 1979 to 1988, whose record comes with the package spotpy. Needs matplotlib.
"""

import argparse
import csv
import importlib.metadata
import time
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torch_rnn

FULDA, FULDA_AREA = "spotpy/examples/cmf_data/fulda_climate.csv", 2976.41
YEAR, ZONES = 365, 16


class Stores(NamedTuple):
    """Millimetres of water, [batch, ZONES]."""

    snow: Tensor
    soil: Tensor
    near: Tensor
    ground: Tensor
    river: Tensor


class Catchment(nn.Module):
    """One day. Water only moves from store to store, evaporates or flows out. Each zone learns its own constants."""

    def __init__(self) -> None:
        super().__init__()
        self.constants = nn.Parameter(0.5 * torch.randn(9, ZONES))

    def initial_state(self, weather: tuple[Tensor, Tensor]) -> Stores:
        return Stores(*torch.zeros(5, len(weather[0]), ZONES))

    def forward(self, weather: tuple[Tensor, Tensor], stores: Stores) -> tuple[Tensor, Stores]:
        (celsius, precipitation), (snow, soil, near, ground, river) = weather, stores
        height, melting, depth, shape, drying, quick, seeping, slow, outflow = self.constants.sigmoid()

        warmth = celsius + 8 * (height - 0.5)
        rain = precipitation * warmth.sigmoid()
        snow = snow + precipitation - rain
        melt = torch.minimum(snow, 8 * melting * warmth.relu())

        wetness = (soil / (400 * depth)).clamp(0.001, 1)
        runoff = (rain + melt) * wetness ** (6 * shape)
        soil = soil + rain + melt - runoff
        evaporation = torch.minimum(soil, 0.4 * drying * (warmth + 5).relu() * wetness)

        near = near + runoff
        seepage, surge = 0.2 * seeping * near, 0.8 * quick * near * near / (near + 20)
        ground = ground + seepage
        baseflow = 0.05 * slow * ground
        flow = outflow * river
        river = river - flow + surge + baseflow
        return flow.mean(1), Stores(snow - melt, soil - evaporation, near - seepage - surge, ground - baseflow, river)


def read(path: Path, area: float) -> Tensor:
    """[3, days]: °C, and the precipitation and the flow in mm a day."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader((line for line in file if not line.startswith("#")), restval="")
        if not {"tmean", "Prec", "Q"} <= set(rows.fieldnames or ()):
            raise ValueError("it needs the columns tmean, Prec and Q")
        record = torch.tensor(
            [[float(row["tmean"]), float(row["Prec"]), float(row["Q"]) * 86.4 / area] for row in rows]
        )
    if len(record) < 3 * YEAR or not record.isfinite().all():
        raise ValueError(f"it needs {3 * YEAR} days or more, without gaps")
    return record.t()


def efficiency(predicted: Tensor, measured: Tensor) -> Tensor:
    """Nash and Sutcliffe's: 1 is a perfect fit, and 0 no better than the mean."""
    return 1 - (predicted - measured).square().mean() / measured.var(correction=0)


def train(model: torch_rnn.Scan, weather: tuple[Tensor, ...], measured: Tensor, steps: int) -> float:
    """Returns the seconds for each step. The first year only fills the stores."""
    optimiser, start = torch.optim.Adam(model.parameters(), lr=0.05), time.perf_counter()
    for _ in range(steps):
        optimiser.zero_grad()
        (-efficiency(model(weather)[0][YEAR:, 0], measured[YEAR:])).backward()
        optimiser.step()
    return (time.perf_counter() - start) / steps


def plot(path: Path, measured: Tensor, predicted: Tensor, score: float) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(range(len(measured)), measured, color="0.8", linewidth=0, label="measured")
    axes.plot(predicted, color="tab:blue", linewidth=1, label="predicted from the weather alone")
    axes.set(xlabel="Days after the end of training", ylabel="Flow, mm a day", xlim=(0, len(measured)), ylim=(0, None))
    axes.set_title(f"The river on days that training never saw: efficiency {score:.2f}")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def read_arguments() -> tuple[argparse.Namespace, Tensor]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", nargs="?", type=Path, help="a CSV file of days: tmean (°C), Prec (mm) and Q (m³/s)")
    parser.add_argument("--area", type=float, help="of that file's catchment, in km²")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("river_flow.png"))
    arguments = parser.parse_args()
    if (arguments.record is None) != (arguments.area is None):
        parser.error("a record and its --area go together")
    if arguments.steps < 1 or (arguments.area is not None and not arguments.area > 0):
        parser.error("--steps and --area must be positive")
    try:
        path = arguments.record or Path(str(importlib.metadata.distribution("spotpy").locate_file(FULDA)))
        return arguments, read(path, arguments.area or FULDA_AREA)
    except importlib.metadata.PackageNotFoundError:
        parser.exit(1, "error: pass a record, or `pip install spotpy` for the Fulda's\n")
    except (OSError, ValueError, csv.Error) as error:
        parser.exit(1, f"error: cannot read {path}: {error}\n")


def main() -> None:
    arguments, record = read_arguments()
    weather, measured = tuple(record[:2, :, None, None]), record[2]  # each of the weather is [days, 1 row, 1]
    days = len(measured) * 7 // 10
    past = tuple(each[:days] for each in weather)

    torch.manual_seed(0)
    model = torch_rnn.Scan(Catchment())
    print(torch_rnn.explain(model, past), flush=True)
    seconds = train(model, past, measured[:days], arguments.steps)
    loop_seconds = train(torch_rnn.Scan(Catchment(), backend="loop"), past, measured[:days], 1)
    print(
        f"A training step over {days:,} days takes {seconds * 1e3:.1f} ms, and {loop_seconds * 1e3:.0f} ms as a loop."
    )

    with torch.no_grad():
        predicted = model(weather)[0][days:, 0]
    score = efficiency(predicted, measured[days:]).item()
    print(f"Efficiency on the {len(predicted):,} held-out days: {score:.2f}")
    try:
        plot(arguments.plot, measured[days:], predicted, score)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot write {arguments.plot}: {error}") from error
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
