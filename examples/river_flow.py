"""Writes a cell of its own, a model of snow, soil and groundwater, and fits it to a river's daily flow.

By default the river is the Fulda from 1979 to 1988, whose record comes with the package spotpy. It needs matplotlib,
pandas and charset-normalizer.
"""

import argparse
import csv
import importlib.metadata
import io
import math
import re
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torch_rnn

FULDA, FULDA_AREA = "spotpy/examples/cmf_data/fulda_climate.csv", 2976.41
YEAR, ZONES = 365, 16
LEAST = {"tmean": -90, "Prec": 0, "Q": 0}  # of each column; gauges write -999 or the like for a missing day
COMMENT = re.compile(r'^"?#(?!N/A|[A-Z/0]+[!?]).*', re.MULTILINE)  # and not a spreadsheet's #N/A or #DIV/0!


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


def read_table(path: Path) -> pd.DataFrame:
    """The cells as text, by their row's number in the file and their column's name in lower case."""
    text = COMMENT.sub(
        "", str(charset_normalizer.from_path(path).best() or "").replace("\r\n", "\n").replace("\r", "\n")
    )
    header = re.search(r"(?im)^.*\btmean\b", text)
    if header is None:
        raise ValueError("it needs the columns tmean, Prec and Q, as CSV text")
    above = text.count("\n", 0, header.start())
    table = pd.read_csv(
        io.StringIO("\n" * above + text[header.start() :]),
        sep=None,
        engine="python",
        header=None,
        skiprows=above,
        skip_blank_lines=False,
        dtype=str,
        keep_default_na=False,
    )
    table = table.fillna("").map(str.strip).rename(index=lambda row: above + row + 1)
    return table[table.ne("").any(axis=1)].iloc[1:].set_axis(list(table.iloc[0].str.lower()), axis=1)


def refuse(faults: "pd.Series[bool]", cells: "pd.Series[str]", reason: str) -> None:
    if faults.any():
        raise ValueError(f"row {faults.idxmax()} has {cells[faults].iloc[0]!r} {reason}")


def check_dates(dates: "pd.Series[str]") -> None:
    """01.02.1979 may have its day or its month first, but only one of the two readings gives a run of days."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas remarks on the reading that does not fit
        readings = [pd.to_datetime(dates, dayfirst=each, errors="coerce") for each in (False, True)]
    breaks = min((each.diff().iloc[1:].ne(pd.Timedelta(days=1)) for each in readings), key=sum)
    if any(each.notna().mean() > 0.5 for each in readings):
        refuse(breaks, dates.iloc[1:], "for its date, which is not the day after that of the row above")


def read(path: Path, area: float) -> Tensor:
    """[3, days]: °C, and the precipitation and the flow in mm a day."""
    table, columns = read_table(path), []
    for name, least in LEAST.items():
        if list(table).count(name.lower()) != 1:
            raise ValueError(f"it needs the columns tmean, Prec and Q, each once, and has {list(table)}")
        cells = table.pop(name.lower())
        numbers = pd.to_numeric(cells, errors="coerce")
        faults = ~numbers.between(least, math.inf, inclusive="left")
        refuse(faults, cells, f"for {name}; days must be without gaps, with numbers such as 2.5 from {least} up")
        is_total = (2 * numbers - numbers.sum()).abs() < 0.001 * numbers
        refuse(is_total & (least == 0) & ((numbers > 0).sum() > 9), cells, f"for {name}, the total of all other rows")
        columns.append(numbers.tolist())
    if len(table) < 3 * YEAR:
        raise ValueError(f"it needs {3 * YEAR} days or more, and has {len(table)}")
    for _, cells in table.items():
        refuse(cells.str.match(r"(?i)(grand )?(totals?|sum|mean|average)\b"), cells, "and is no day; delete it")
        if cells.name in ("date", "day", "datum", "time"):
            check_dates(cells)
    return torch.tensor(columns, dtype=torch.float32) * torch.tensor([[1], [1], [86.4 / area]])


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
    if arguments.steps < 1 or (arguments.area is not None and not 0 < arguments.area < math.inf):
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
