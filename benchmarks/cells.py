"""Cells for `Scan`, written as they would be for a Python loop. Each maps (x, states) to (y, states)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

States = tuple[Tensor, ...]
Result = tuple[Tensor, States]


class Cell(nn.Module):
    def __init__(self, *widths: int, **layers: nn.Module) -> None:
        super().__init__()
        self.widths, self.at = widths, nn.ModuleDict(layers)

    def first_states(self, batch: int) -> States:
        return tuple(torch.rand(batch, width) for width in self.widths)


class Lstm(Cell):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(units, units, x=nn.Linear(inputs, 4 * units), h=nn.Linear(units, 4 * units))

    def forward(self, x: Tensor, states: States) -> Result:
        write, keep, content, show = (self.at["x"](x) + self.at["h"](states[0])).chunk(4, -1)
        memory = torch.sigmoid(keep) * states[1] + torch.sigmoid(write) * torch.tanh(content)
        y = torch.sigmoid(show) * torch.tanh(memory)
        return y, (y, memory)


class OriginalGru(Cell):
    """Cho et al. 2014."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(units, gates=nn.Linear(inputs + units, 2 * units), content=nn.Linear(inputs + units, units))

    def forward(self, x: Tensor, states: States) -> Result:
        reset, keep = self.at["gates"](torch.cat([x, *states], -1)).sigmoid().chunk(2, -1)
        y = keep * states[0] + (1 - keep) * self.at["content"](torch.cat([x, reset * states[0]], -1)).tanh()
        return y, (y,)


class MinGru(Cell):
    """Feng et al. 2024."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(units, x=nn.Linear(inputs, 2 * units))

    def forward(self, x: Tensor, states: States) -> Result:
        share, content = self.at["x"](x).chunk(2, -1)
        y = states[0] + share.sigmoid() * (content - states[0])
        return y, (y,)


class SLstm(Cell):
    """Beck et al. 2024, with two heads."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(*[units] * 4, x=nn.Linear(inputs, 4 * units))
        self.heads = nn.Parameter(torch.randn(2, units // 2, 2 * units) / units)

    def forward(self, x: Tensor, states: States) -> Result:
        y, memory, total, scale = states
        by_head = torch.bmm(y.unflatten(1, (2, -1)).transpose(0, 1), self.heads).unflatten(2, (4, -1))
        write, keep, content, show = (self.at["x"](x) + by_head.permute(1, 2, 0, 3).flatten(1)).chunk(4, -1)
        keep = scale + F.logsigmoid(keep)
        scale = write.maximum(keep)
        write, keep = (write - scale).exp(), (keep - scale).exp()
        memory, total = keep * memory + write * content.tanh(), keep * total + write
        y = show.sigmoid() * memory / total
        return y, (y, memory, total, scale)


class NormalizedGru(Cell):
    """Hafner et al. 2021."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(units, both=nn.Linear(inputs + units, 3 * units, bias=False), norm=nn.LayerNorm(3 * units))

    def forward(self, x: Tensor, states: States) -> Result:
        reset, content, share = self.at["norm"](self.at["both"](torch.cat([x, *states], -1))).chunk(3, -1)
        y = states[0].lerp((reset.sigmoid() * content).tanh(), (share - 1).sigmoid())
        return y, (y,)


class Fire(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, excess: Tensor) -> Tensor:
        context.save_for_backward(excess)
        return excess.gt(0).type_as(excess)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        excess: Tensor = context.saved_tensors[0]
        return gradient / (1 + 10 * excess * excess)


class Spiking(Cell):
    """Leaky integrate-and-fire neurons with a surrogate gradient."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(units, units, x=nn.Linear(inputs, units), h=nn.Linear(units, units, bias=False))

    def forward(self, x: Tensor, states: States) -> Result:
        voltage = 0.8 * states[1] + self.at["x"](x) + self.at["h"](states[0]) - states[0].detach()
        spikes = Fire.apply(voltage - 1)
        return spikes, (spikes, voltage)


class ClosedForm(Cell):
    """Hasani et al. 2022. The first feature is the time since the last step."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(units, trunk=nn.Linear(inputs + units, units), heads=nn.Linear(units, 4 * units))

    def forward(self, x: Tensor, states: States) -> Result:
        early, late, rate, offset = self.at["heads"](F.silu(self.at["trunk"](torch.cat([x, *states], -1)))).chunk(4, -1)
        share = torch.sigmoid(rate * x[:, :1] + offset)
        y = (1 - share) * early.tanh() + share * late.tanh()
        return y, (y,)


class DecayingGru(Cell):
    """After Che et al. 2018, with a read-out. The first feature is the time since the last step."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(units, rate=nn.Linear(1, units), gru=nn.GRUCell(inputs, units), classes=nn.Linear(units, 10))

    def forward(self, x: Tensor, states: States) -> Result:
        h = self.at["gru"](x, states[0] / self.at["rate"](x[:, :1]).relu().exp())
        return F.log_softmax(self.at["classes"](h), -1), (h,)


class Mogrifier(Cell):
    """Melis et al. 2020, with two rounds."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(units, units, q=nn.Linear(units, inputs), r=nn.Linear(inputs, units), lstm=Lstm(inputs, units))

    def forward(self, x: Tensor, states: States) -> Result:
        x = x * 2 * torch.sigmoid(self.at["q"](states[0]))
        result: Result = self.at["lstm"](x, (states[0] * 2 * torch.sigmoid(self.at["r"](x)), states[1]))
        return result


class OrderedNeurons(Cell):
    """Shen et al. 2019."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(units, units, x=nn.Linear(inputs, 6 * units), h=nn.Linear(units, 6 * units))

    def forward(self, x: Tensor, states: States) -> Result:
        upper, lower, write, keep, content, show = (self.at["x"](x) + self.at["h"](states[0])).chunk(6, -1)
        upper, lower = F.softmax(upper, -1).cumsum(-1), 1 - F.softmax(lower, -1).cumsum(-1)
        keep, write = upper * (1 - lower * (1 - keep.sigmoid())), lower * (1 - upper * (1 - write.sigmoid()))
        memory = keep * states[1] + write * content.tanh()
        y = show.sigmoid() * memory.tanh()
        return y, (y, memory)


class WorldModel(Cell):
    """After Hafner et al. 2023, with the likeliest of 8 classes in each of 8 groups."""

    def __init__(self, inputs: int, units: int) -> None:
        prior = nn.Sequential(nn.Linear(64, units), nn.RMSNorm(units), nn.SiLU())
        posterior = nn.Sequential(nn.Linear(inputs + units, units), nn.SiLU(), nn.Linear(units, 64))
        super().__init__(units, 64, prior=prior, core=NormalizedGru(units, units), posterior=posterior)

    def forward(self, x: Tensor, states: States) -> Result:
        h, _ = self.at["core"](self.at["prior"](states[1]), states[:1])
        chances = self.at["posterior"](torch.cat([x, h], -1)).view(-1, 8, 8).softmax(-1)
        latent = chances + (F.one_hot(chances.argmax(-1), 8) - chances).detach()
        return h, (h, latent.view(-1, 64))


CELLS: list[Any] = [Lstm, OriginalGru, MinGru, SLstm, NormalizedGru, Spiking]
CELLS += [ClosedForm, DecayingGru, Mogrifier, OrderedNeurons, WorldModel]
