"""Orders a step's expressions and row ops as phases before, in and after the steps, and writes the step's text."""

import collections
import graphlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_rnn._scan.graph import Columns, Opaque, Operand, Weight, closure
from torch_rnn._scan.lowering.calls import INDICES, constant_in_text, name_in_text, shape_in_text
from torch_rnn._scan.lowering.expressions import Expr, reachable
from torch_rnn._scan.lowering.kernels import CHEAP, Kernel, in_pieces
from torch_rnn._scan.lowering.slicing import Slicer
from torch_rnn._scan.lowering.values import Part, RowOp, Value, WeightSlice

WHENS = BEFORE, EACH, AFTER = "before", "each", "after"
_MOST_REPEATED = 4  # operations, and views, that a later kernel repeats
_LEAST_MATRIX, _LEAST_VECTOR = 512, 16  # units


@dataclass
class Step:
    text: str
    inputs: list[Columns]
    contexts: list[Columns]  # the text's last states, which are constant
    weights: list[WeightSlice]
    phases: dict[str, list[str]]  # described, for `explain`
    state_words: list[int]  # how many of the text's states each of the graph's takes
    output_words: list[int]  # the same of outputs
    output_units: list[int]  # of each of the text's
    saved: int  # numbers for each token, without padding
    has_views: bool


def _row_op_of(expression: Expr) -> RowOp | None:
    origin = expression.payload.value.origin if expression.op == "part" else None
    return origin if isinstance(origin, RowOp) else None


def _operands_of(expression: Expr) -> Sequence[Expr]:
    return row_op.operands if (row_op := _row_op_of(expression)) else expression.args


def _all_behind(roots: Iterable[Expr]) -> list[Expr]:
    return reachable(roots, _operands_of)


def _viewed_by(expression: Expr) -> Sequence[Expr]:
    """Its operands within a kernel, or what it is a view of."""
    row_op = _row_op_of(expression)
    return row_op.operands if row_op and row_op.kind == "view" else expression.args


def _is_cheaper_again(expression: Expr, units: int) -> bool:
    """Whether it is a little arithmetic on broadcasts, which costs more to store, save and load than to repeat."""
    found = [each for each in reachable([expression]) if each.op not in ("number", "detach")]
    views = [row_op for each in found if (row_op := _row_op_of(each)) and row_op.kind == "view"]
    lasting = [each for each in found if each.op == "part" and each.payload.value.kind in ("vector", "context")]
    return (
        0 < len(views) <= _MOST_REPEATED
        and all(4 * each.operand_units[0] <= units for each in views)
        and len(found) - len(views) - len(lasting) == sum(each.op in CHEAP for each in found) <= _MOST_REPEATED
    )


class Scheduler:
    """A row op runs as early as it can, and an expression as late, so that few kernels hand little to each other."""

    def __init__(self, slicer: Slicer, outputs: Sequence[Columns]) -> None:
        self.slicer, self.nexts = slicer, slicer.next_states()
        words = list(map(slicer.output, outputs))
        self.output_words = list(map(len, words))
        self.outputs = [(word, len(columns)) for columns, each in zip(outputs, words, strict=True) for word in each]
        slicer.finish()
        self._ends = slicer.results()
        self._states = {*slicer.states, *slicer.contexts.values()}
        self._copies: dict[tuple[Expr, str], Part] = {}  # of views
        self.phases: dict[str, list[RowOp | Kernel]] = {when: [] for when in WHENS}
        self._kernel_of: dict[
            tuple[Expr, int], tuple[Kernel, str]
        ] = {}  # a constant expression may come in several widths
        self._places: dict[tuple[Expr, int, bool], Part] = {}  # the flag is for what the phases after the steps read
        self._operands: dict[RowOp, list[Part]] = {}
        self._shares: list[tuple[Value, Part]] = []

    def write(self) -> Step:
        behind = _all_behind(each for each, _ in self.nexts + self.outputs)
        row_ops = list(dict.fromkeys(filter(None, map(_row_op_of, behind))))
        in_steps = [each for each, _ in self.nexts] + list(filter(self._reduces_matrix, behind))
        feeding = set(map(_row_op_of, _all_behind(in_steps)))
        of_states = self._reached_from_states(behind)
        whens = {
            row_op: BEFORE if of_states.isdisjoint(row_op.operands) else EACH if row_op in feeding else AFTER
            for row_op in row_ops
        }
        earlier = {row_op: list(filter(None, map(_row_op_of, reachable(row_op.operands)))) for row_op in row_ops}
        depths: dict[RowOp, int] = {}
        for row_op in graphlib.TopologicalSorter(earlier).static_order():
            depths[row_op] = 1 + max(
                (depths[each] for each in earlier[row_op] if whens[each] == whens[row_op]), default=0
            )
        last = {row_op for row_op in row_ops if whens[row_op] == AFTER}
        late = {each for each, _ in self.outputs if not last.isdisjoint(map(_row_op_of, reachable([each])))}
        for when in WHENS:
            for depth in sorted({depths[row_op] for row_op in row_ops if whens[row_op] == when}):
                self._add_row_ops(
                    [row_op for row_op in row_ops if whens[row_op] == when and depths[row_op] == depth], when
                )
            if when == EACH:
                carried = self._finish_steps([each for each in self.outputs if each[0] not in late])
        self._compute([each for each in self.outputs if each[0] in late], AFTER)
        outputs = [self._local(each, units, AFTER if each in late else EACH) for each, units in self.outputs]
        kernels = [(each, when) for when in WHENS for each in self.phases[when] if isinstance(each, Kernel)]
        for kernel, when in reversed(kernels):  # each asks earlier ones to write what it reads
            for each in kernel.reads():
                self._place(each, kernel.units, when)
        self._share_gradients(behind, row_ops)
        return TextWriter(self, carried, outputs).step()

    def _reduces_matrix(self, expression: Expr) -> bool:
        """After the steps that would need a copy of the matrix for each token."""
        row_op = _row_op_of(expression)
        if row_op is None or row_op.view is None or row_op.kind == "view" or row_op.result.units < _LEAST_VECTOR:
            return False
        states = self._states.intersection(reachable(row_op.operands, _viewed_by))
        return any(each.payload.units >= max(_LEAST_MATRIX, 4 * row_op.result.units) for each in states)

    def _reached_from_states(self, behind: list[Expr]) -> set[Expr]:
        users = collections.defaultdict[Expr, list[Expr]](list)
        for each in behind:
            for operand in _operands_of(each):
                users[operand].append(each)
        return closure(self._states, users.__getitem__)

    def _new_kernel(self, units: int, when: str) -> Kernel:
        kernel = Kernel(units, set(), lambda each: self._place(each, units, when))
        self.phases[when].append(kernel)
        return kernel

    def _compute(self, roots: Sequence[tuple[Expr, int]], when: str) -> None:
        """Adds kernels for each width, of what no earlier one computes."""
        for units in dict.fromkeys(units for _, units in roots):
            own_roots = [each for each, width in roots if width == units and (each, units) not in self._kernel_of]

            def new_operands(each: Expr, units: int = units) -> tuple[Expr, ...]:
                return () if (each, units) in self._kernel_of and not _is_cheaper_again(each, units) else each.args

            found = reachable(own_roots, new_operands)
            for own in in_pieces(list(filter(new_operands, found)), self._ends):
                kernel = self._new_kernel(units, when)
                kernel.own.update(own)
                self._kernel_of = {(each, units): (kernel, when) for each in own} | self._kernel_of

    def _write(self, expression: Expr, part: Part, when: str) -> Part:
        """Has a kernel of that time write an expression to a place. If none computes it, the last one copies it."""
        kernel, its_time = self._kernel_of.get((expression, part.units), (None, None))
        if kernel is None or its_time != when:
            row_op = _row_op_of(expression)  # which the last kernel may be writing
            last = self.phases[when][-1] if self.phases[when] and not (row_op and row_op.view) else None
            kernel = (
                last if isinstance(last, Kernel) and last.units == part.units else self._new_kernel(part.units, when)
            )
        kernel.writes.append((part, expression))
        return part

    def _place(self, expression: Expr, units: int, when: str) -> Part:
        """Where a phase of that time finds an expression."""
        if (row_op := _row_op_of(expression)) and row_op.kind == "view":
            (source,) = self._operands[row_op] or [self._place(row_op.operands[0], row_op.operand_units[0], when)]
            return Part(units, source.value, source.index, row_op.view)
        if expression.op == "part" and not (when == AFTER and expression in self._states):
            return expression.payload  # type: ignore[no-any-return]
        its_time = self._kernel_of.get((expression, units), (None, EACH if expression.op == "part" else when))[1]
        place = self._places.get((expression, units, False))
        is_copy = when == AFTER and (expression.op == "part" or (place is not None and place.value.is_next_state))
        if (expression, units, is_copy) not in self._places:
            self._places[expression, units, is_copy] = self._write(
                expression, Part(units, Value("local", 1, units)), its_time
            )
        return self._places[expression, units, is_copy]

    def _dense(self, expression: Expr, units: int, when: str) -> Part:
        """The same, but never a view."""
        if (row_op := _row_op_of(expression)) is None or row_op.kind != "view":
            return self._place(expression, units, when)
        if (expression, when) not in self._copies:
            self._copies[expression, when] = self._write(expression, Part(units, Value("local", 1, units)), when)
        return self._copies[expression, when]

    def _local(self, expression: Expr, units: int, when: str) -> Part:
        """The same, and never an argument of the step."""
        place = self._dense(expression, units, when)
        return (
            place
            if place.value.kind == "local"
            else self._write(expression, Part(units, Value("local", 1, units)), when)
        )

    def _updates_beside(self, row_ops: list[RowOp]) -> list[tuple[Expr, int]]:
        """The next states that can share the pass of a reduction over a matrix, since all that they need is known."""
        widths = {each.operand_units[0] for each in row_ops if each.view is not None and each.kind != "view"}
        return [
            (each, units)
            for each, units in self.nexts
            if units in widths
            and units >= _LEAST_MATRIX
            and all(row_op in self._operands for row_op in filter(None, map(_row_op_of, reachable([each]))))
        ]

    def _add_row_ops(self, row_ops: list[RowOp], when: str) -> None:
        roots = [pair for row_op in row_ops for pair in zip(row_op.operands, row_op.operand_units, strict=True)]
        self._compute(roots + (self._updates_beside(row_ops) if when == EACH else []), when)
        for row_op in row_ops:
            first, units = row_op.operands[0], row_op.operand_units[0]
            pairs = zip(row_op.operands, row_op.operand_units, strict=True)
            if row_op.kind == "view":  # each kernel finds the operand by itself, unless that is a view too
                inner = _row_op_of(first)
                places = [self._dense(first, units, when)] if inner and inner.kind == "view" else []
            elif row_op.view is not None:
                places = [self._write(first, Part(units, row_op.result, 0, row_op.view, row_op.kind != "sum"), when)]
            elif row_op.kind == "gather":
                places = [self._dense(each, width, when) for each, width in pairs]
            elif row_op.kind == "call" or len(row_op.operands) == 1:
                places = [
                    (self._local if each.op == "part" and each.payload.value.kind == "vector" else self._dense)(
                        each, width, when
                    )
                    for each, width in pairs
                ]
            elif all(
                each.op == "part"
                and (each.payload.value, each.payload.index) == (first.payload.value, first.payload.index + index)
                for index, each in enumerate(row_op.operands)
            ):
                places = [each.payload for each in row_op.operands]
            else:
                value = Value("local", len(row_op.operands), units)
                places = [
                    self._write(each, Part(units, value, index), when) for index, each in enumerate(row_op.operands)
                ]
            self._operands[row_op] = places
        # Products come last, so that the kernel after them can take their results block by block.
        self.phases[when] += sorted(
            (each for each in row_ops if each.view is None), key=lambda row_op: row_op.kind == "product"
        )

    def _finish_steps(self, outputs: list[tuple[Expr, int]]) -> list[Part]:
        self._compute(self.nexts + outputs, EACH)
        carried: list[Part] = []
        for each, units in self.nexts:
            place = self._places.get((each, units, False))
            if self._kernel_of.get((each, units), (None, None))[1] != EACH or (
                place is not None and place.value.is_next_state
            ):
                place = self._write(each, Part(units, Value("local", 1, units)), EACH)
            place = place or self._place(each, units, EACH)
            place.value.is_next_state = True
            carried.append(place)
        return carried

    def _share_gradients(self, behind: list[Expr], row_ops: list[RowOp]) -> None:
        """Where two products are only ever added, part by part, one gradient serves both."""
        roots = [each for each, _ in self.nexts + self.outputs] + [
            each for row_op in row_ops for each in row_op.operands
        ]
        uses = collections.Counter([*roots, *(operand for each in behind for operand in each.args)])

        def terms_of(total: Expr) -> list[Part]:
            terms, waiting = [], [total]
            while waiting:
                if (each := waiting.pop()).op == "add":
                    inner.add(each)
                    waiting += [operand for operand in reversed(each.args) if uses[operand] == 1]
                elif (row_op := _row_op_of(each)) and row_op.kind == "product" and each.has_gradient:
                    terms.append(each.payload)
            return terms

        partners, inner = dict[Value, dict[int, Part]](), set[Expr]()
        for each in reversed(behind):  # whole sums come before their inner ones
            terms = terms_of(each) if each.op == "add" and each not in inner else []
            for term in terms[1:]:
                partners.setdefault(term.value, {}).setdefault(term.index, terms[0])
        targets: set[Value] = set()
        for value, parts in partners.items():
            first = parts.get(0)
            is_run = (
                first is not None
                and [(parts[index].value, parts[index].index - index) for index in parts]
                == [(first.value, first.index)] * value.parts
            )
            if (
                first is not None
                and is_run
                and value not in targets
                and first.value is not value
                and not first.value.shares_gradient
            ):
                value.shares_gradient = True
                targets.add(first.value)
                self._shares.append((value, first))


class TextWriter:
    def __init__(self, scheduler: Scheduler, carried: list[Part], outputs: list[Part]) -> None:
        self.scheduler, self.carried, self.outputs = scheduler, carried, outputs
        self.numbers: dict[Value, int] = {}
        self.lines: list[str] = []
        self.contexts: list[Value] = []
        self.has_views = self.has_calls = False
        self.inputs: list[Columns] = []
        self.weights: list[WeightSlice] = []
        self.saved: set[tuple[Value, int]] = set()
        self.hidden = 0  # what reductions save

    def slice_of(self, value: Value | None, first: int = 0, parts: int = 1) -> str:
        """Declares the value when it is first used."""
        if value is None:
            return "-"
        if value not in self.numbers:
            self.numbers[value] = len(self.numbers)
            sizes = {
                "input": [value.units, int(value.has_gradient)],
                "state": [value.units],
                "context": [value.units],
                "local": [value.parts, value.units],
            }
            self.lines.append(
                " ".join(
                    map(
                        str,
                        [
                            "state" if value.kind == "context" else value.kind,
                            *sizes.get(value.kind, [value.parts, value.units, int(value.has_gradient)]),
                        ],
                    )
                )
            )
            self.contexts += [value] * (value.kind == "context")
            if value.kind in ("input", "vector"):
                (self.inputs if value.kind == "input" else self.weights).append(value.origin)
        return f"{self.numbers[value]}:{first}:{parts}"

    def whole(self, value: Value | None) -> str:
        return self.slice_of(value, 0, value.parts if value else 0)

    def row_op(self, row_op: RowOp, when: str) -> str:
        """Returns a description."""
        places, result = self.scheduler._operands[row_op], self.whole(row_op.result)
        size = row_op.result.parts * row_op.result.units
        if row_op.called:
            return self.call(row_op.called, places, result, when)
        if row_op.kind == "gather":
            runs = [
                f"{self.slice_of(places[source].value, places[source].index)} {first} {stride} {length}"
                for source, first, stride, length in row_op.runs
            ]
            self.lines.append(" ".join([f"gather {when} {result} {len(runs)}", *runs]))
            return f"gather of {size}"
        operand, vectors = (
            self.slice_of(places[0].value, places[0].index, len(places)),
            " ".join(map(self.whole, row_op.vectors)),
        )
        if row_op.matrix is None:
            self.lines.append(
                f"reduce {when} {row_op.kind} {operand} {result} {row_op.groups} {row_op.epsilon!r} {vectors}"
            )
            self.hidden += sum(row_op.operand_units) * (
                row_op.result.has_gradient and row_op.kind not in ("sum", "cumsum")
            )
            return f"{row_op.kind} of {sum(row_op.operand_units)}" + (
                f" in {row_op.groups} groups" if row_op.groups > 1 else ""
            )
        self.lines.append(
            f"product {when} {operand} {result} {vectors} {row_op.groups} {int(row_op.matrix.node.differentiable)}"
        )
        self.weights.append(row_op.matrix)
        if row_op.matrix.node.differentiable:
            self.saved.add((places[0].value, places[0].index))
        return f"product {places[0].units} → {size}" + (f" in {row_op.groups} blocks" if row_op.groups > 1 else "")

    def call(self, called: Sequence[Opaque], places: list[Part], result: str, when: str) -> str:
        node, results = called[0], [f"{each.result or 0} {shape_in_text(each.shape)}" for each in called]
        slices, words = [self.slice_of(each.value, each.index) for each in places], []
        for name, argument in node.arguments.items():
            if isinstance(argument, Operand):
                kind, shape = "indices" if name in INDICES else "rows", node.shapes[argument.index]
                words.append(f"{kind} {slices[argument.index]} {shape_in_text(shape)}")
            elif isinstance(argument, Weight):
                words.append(f"weight {int(argument.differentiable)} {shape_in_text(argument.shape)}")
                self.weights.append(WeightSlice(argument))
            else:
                words.append(constant_in_text(argument) or "")
        head = f"call {when} {name_in_text(node.operator)} {result} {len(results)}"
        self.lines.append(" ".join([head, *results, str(len(words)), *words]))
        self.saved.update((each.value, each.index) for each in places if any(own.differentiable for own in called))
        self.has_calls = True
        return f"{node.name} {' and '.join(str(each.units) for each in places)} → {sum(each.width for each in called)}"

    def kernel(self, kernel: Kernel, when: str) -> str:
        ports, *code = kernel.text(self.slice_of)
        self.lines += [f"pointwise {when} {ports}", *code]
        self.saved.update(kernel.recalled())
        count = int(code[0].split()[1]) - len(kernel.writes)
        self.has_views |= kernel.has_views()
        work = (
            f"{count} pointwise operation{'s' * (count > 1)} on {kernel.units}" if count else f"copy of {kernel.units}"
        )
        results = [
            f"{part.value.units} {'maxima' if part.takes_greatest else 'sums'}"
            for part, _ in kernel.writes
            if part.view
        ]
        return " into ".join(filter(None, [work, " and ".join(results)]))

    def step(self) -> Step:
        states = [self.slice_of(each.payload.value) for each in self.scheduler.slicer.states]
        described = {
            when: [self.row_op(each, when) if isinstance(each, RowOp) else self.kernel(each, when) for each in phases]
            for when, phases in self.scheduler.phases.items()
        }
        ends = [
            f"share {self.whole(value)} {self.slice_of(other.value, other.index, value.parts)}"
            for value, other in self.scheduler._shares
        ]
        ends += [f"carry {state} {self.slice_of(part.value)}" for state, part in zip(states, self.carried, strict=True)]
        ends += [f"carry {self.slice_of(each)} {self.slice_of(each)}" for each in self.contexts]
        ends += [f"output {self.slice_of(part.value, part.index)}" for part in self.outputs]
        if not self.inputs:  # the engine takes the number of steps from its first input
            self.slice_of(Value("input", 1, 1, ()))
        saved = self.hidden + sum(value.units for value, _ in self.saved if value.kind in ("local", "state"))
        counts = self.scheduler.slicer.state_words, self.scheduler.output_words, [each.units for each in self.outputs]
        version = 2 if self.has_views or self.has_calls or self.contexts else 1  # the oldest that has all this
        text, contexts = (
            "\n".join([f"step {version}", *self.lines, *ends, "end"]),
            [each.origin for each in self.contexts],
        )
        return Step(text, self.inputs, contexts, self.weights, described, *counts, saved, self.has_views)
