"""What the cache and the guards know of the adapters that `forms` puts around a user's cell."""

import functools
from typing import Any


class Adapted(functools.partial[Any]):
    """A function of ours, whose first argument is the user's cell. Its last are its held rows, and its `Attributes`."""


def users_cell(cell: Any) -> Any:
    return cell.args[0] if isinstance(cell, Adapted) else cell


def held_rows_of(cell: Any) -> list[Any]:
    """The tensors in the user's cell that an adapter replaces by contexts. The guards take any others for them."""
    return cell.args[-2] if isinstance(cell, Adapted) else []


class Attributes:
    """The places that an adapter fills before the cell runs. The guards take any other for it.

    The guards find a cell's objects as its code runs, which would be too late to see these places empty. So they
    first take in `code`: that which is known to run, each with its globals.
    """

    def __init__(self, places: list[tuple[Any, Any]], code: list[Any]) -> None:
        self.places, self.code = places, code if places else []
