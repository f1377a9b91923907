"""For the checks on a GPU."""

import torch

from torch_rnn._torch import require


def keep_stream_busy(cycles: int) -> None:
    require(torch.cuda, "_sleep", "the check of streams")(cycles)
