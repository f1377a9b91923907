"""Reads a step's text. The operator has taken the same text before, so nothing is checked again."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch_rnn.onnx._scan.operations import OPERATIONS


class Part(NamedTuple):
    value: int
    place: int
    units: int


Slice = tuple[Part, ...]  # empty for none


class Product(NamedTuple):
    operand: Slice
    result: Slice
    bias: Slice
    blocks: int
    weight: int


class Reduction(NamedTuple):
    kind: str
    operand: Slice
    result: Slice
    groups: int
    epsilon: float
    gain: Slice
    shift: Slice


class Gather(NamedTuple):
    result: Slice
    units: list[tuple[Part, int]]  # where each comes from


class Pointwise(NamedTuple):
    ports: list[Slice]
    instructions: list[list[str]]  # forward's, in words


Phase = Product | Reduction | Gather | Pointwise


@dataclass
class Step:
    values: list[Slice] = field(default_factory=list)
    inputs: list[Part] = field(default_factory=list)
    states: dict[Part, Part] = field(default_factory=dict)  # each with its next
    vectors: dict[Slice, int] = field(default_factory=dict)  # each with its place among the weights
    phases: dict[str, list[Phase]] = field(default_factory=lambda: {"before": [], "each": [], "after": []})
    outputs: list[Part] = field(default_factory=list)


def _unknown(kind: str, name: str) -> NotImplementedError:
    return NotImplementedError(f"Scan: cannot export to ONNX with the {kind} {name!r}, which has no translation")


class _Reader:
    def __init__(self, text: str) -> None:
        self.word, self.step, self.weights = iter(text.split()).__next__, Step(), 0

    def integers(self, count: int) -> list[int]:
        return [int(self.word()) for _ in range(count)]

    def slice(self) -> Slice:
        if (word := self.word()) == "-":
            return ()
        value, first, parts = map(int, word.split(":"))
        return self.step.values[value][first : first + parts]

    def declare(self, parts: int, units: int) -> Slice:
        values = self.step.values
        values.append(tuple(Part(len(values), place, units) for place in range(parts)))
        return values[-1]

    def next_weight(self) -> int:
        self.weights += 1
        return self.weights - 1

    def read(self) -> Step:
        if (version := [self.word(), self.word()][1]) != "1":
            raise _unknown("version", version)
        step = self.step
        phases = {"product": self.product, "reduce": self.reduce, "gather": self.gather, "pointwise": self.pointwise}
        while (word := self.word()) != "end":
            if word in phases:
                step.phases[self.word()].append(phases[word]())
            elif word == "input":
                step.inputs += self.declare(1, self.integers(2)[0])
            elif word == "state":
                (state,) = self.declare(1, int(self.word()))
                step.states[state] = state  # until it is carried
            elif word == "vector":
                vector = self.declare(*self.integers(3)[:2])
                step.vectors[vector] = self.next_weight()
            elif word == "local":
                self.declare(*self.integers(2))
            elif word == "carry":
                (state,), (following,) = self.slice(), self.slice()
                step.states[state] = following
            elif word == "output":
                step.outputs += self.slice()
            elif word == "share":  # which concerns gradients only
                self.slice(), self.slice()
            else:
                raise _unknown("statement", word)
        return step

    def product(self) -> Phase:
        return Product(self.slice(), self.slice(), self.slice(), self.integers(2)[0], self.next_weight())

    def reduce(self) -> Phase:
        kind, operand, result = self.word(), self.slice(), self.slice()
        if kind not in ("layer_norm", "softmax", "log_softmax", "cumsum", "sum", "amax", "max", "argmax"):
            raise _unknown("reduction", kind)
        return Reduction(kind, operand, result, int(self.word()), float(self.word()), self.slice(), self.slice())

    def gather(self) -> Phase:
        gather = Gather(self.slice(), [])
        for _ in range(int(self.word())):
            (source,), (first, stride, length) = self.slice(), self.integers(3)
            gather.units.extend((source, first + stride * index) for index in range(length))
        return gather

    def pointwise(self) -> Phase:
        ports = [(self.word(), self.slice())[1] for _ in range(int(self.word()))]
        forward, _backward = self.instructions(), self.instructions()
        return Pointwise(ports, forward)

    def instructions(self) -> list[list[str]]:
        self.word()
        found = []
        for _ in range(int(self.word())):
            if (name := self.word()) not in OPERATIONS and name not in ("set", "give"):
                raise _unknown("operation", name)
            found.append([name, *(self.word() for _ in range(OPERATIONS[name].arity if name in OPERATIONS else 2))])
        return found


def parse(text: str) -> Step:
    return _Reader(text).read()
