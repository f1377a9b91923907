"""An exported Scan equals the eager one in ONNX Runtime, at other lengths and batches than the traced ones."""

import copy

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import torch_rnn
from tests.scan.test_cells import NAMES, layer_of
from tests.support import assert_close, rich_cells
from tests.support.onnx_files import Calling, export, recurrent_nodes, run_file
from tests.support.scan_cells import AdaptiveLif
from tests.support.scan_loop import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
each_exporter = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
TOLERANCE = 5e-5


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def assert_exports(layer, example, path, dynamo, has_flags=False):
    """example(steps, rows) gives the arguments, with time first."""

    def arguments_for(steps, rows):
        x, *rest = copy.deepcopy(example(steps, rows))
        flags = {}
        if has_flags:
            lengths, (mask, reset) = torch.randint(steps + 1, [rows]), torch.rand(2, steps, rows) < 0.6
            for each in tree_leaves(x):
                each[~mask | (torch.arange(steps)[:, None] >= lengths)] = torch.nan if each.is_floating_point() else 99
            flags = {"lengths": lengths, "mask": turned(mask), "reset": turned(~reset)}
        return turned(x), rest, flags

    def turned(tree):
        return tree_map(lambda each: each.transpose(0, 1).contiguous(), tree) if layer.batch_first else tree

    def function(layer, *tensors):
        given = iter(tensors)
        x, rest, flags = tree_map_only(torch.Tensor, lambda _: next(given), first)
        return tree_leaves(layer(x, *rest, **flags))

    first, both = arguments_for(5, 2), "BT" if layer.batch_first else "TB"
    axes = [both] * len(tensors_in(first[0])) + ["B"] * len(tensors_in(first[1])) + ["B", both, both] * has_flags
    model = Calling(function, layer).eval()
    export(model, tensors_in(first), axes, path, dynamo)
    assert recurrent_nodes(path) == ["Scan"]
    for sizes in [(7, 3), (1, 1)]:
        inputs = tensors_in(arguments_for(*sizes))
        if has_flags and sizes == (1, 1):
            inputs[-3].zero_()  # no token at all
        with torch.no_grad():  # as the export ran, whose trace then serves
            actual, expected = run_file(path, inputs), model(*inputs)
        assert [each.dtype for each in actual] == [each.dtype for each in expected]
        assert_close([each.double() for each in actual], [each.double() for each in expected], TOLERANCE)


# The default exporter takes two seconds for each. Neither exporter has AdaptiveLif's fill_diagonal_.
CASES = [(name, False) for name in NAMES if name != "AdaptiveLif"] + [("Spiking", True)]


@pytest.mark.parametrize(("name", "dynamo"), CASES)
def test_a_cell_becomes_one_scan_node(name, dynamo, path):
    cell, number = copy.deepcopy(layer_of(name).cell).float(), NAMES.index(name)
    layer = torch_rnn.Scan(cell, batch_first=number % 2 == 1, reverse=number % 3 == 1)
    assert_exports(layer, cell.example, path, dynamo, has_flags=dynamo or number % 4 > 0)


RICH = [*rich_cells.SHARED[:-1], "odd_memory", "down_and_up", "gated_frames", "large_vocabulary", "masked_attention"]


@pytest.mark.parametrize(("name", "dynamo"), [(name, False) for name in [*RICH, "buckets"]] + [("ConvLstm", True)])
def test_so_does_a_cell_with_axes(name, dynamo, path):
    cell = rich_cells.make(name)
    assert_exports(torch_rnn.Scan(cell), cell.example, path, dynamo, has_flags=name != "Crf")


def test_a_call_without_a_translation_is_refused_by_name(path):
    cell = rich_cells.make("ordered_gates")
    with pytest.raises(NotImplementedError, match=r"with the operator '\w*cum\w+', which has no translation"):
        assert_exports(torch_rnn.Scan(cell), cell.example, path, False)


def test_topk_and_sort_have_one(path):
    def step(cell, x, h):
        top, places = (x + cell.linear(h)).topk(2, 1)
        return torch.cat([top, x.gather(1, places)], 1).sort(1, descending=True).values

    assert_exports(torch_rnn.Scan(Written(step)), example, path, False)


@each_exporter
def test_a_scatter_may_add_and_may_have_more_values_than_indices(path, dynamo):
    def step(cell, x, h):
        places = (x + cell.linear(h)).topk(2, 1).indices
        return h.scatter_add(1, places // 2, x).scatter(1, places[:, :1], h.sin())

    assert_exports(torch_rnn.Scan(Written(step)), example, path, dynamo)


class Written(nn.Module):
    """A cell whose forward is `function(self, x, h, *context)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.table = function, nn.Linear(4, 4), nn.Embedding(9, 4)
        self.conv = nn.Conv1d(2, 2, 3, padding=1)

    def forward(self, *arguments):
        return self.function(self, *arguments)

    def initial_state(self, x):
        return x.new_ones(x.shape[0], 4)


def plain(cell, x, h):
    return (x + cell.linear(h)).tanh()


def example(steps, rows):
    return torch.randn(steps, rows, 4), torch.randn(rows, 4)


@each_exporter
def test_torchs_share_surrounds_the_node(dynamo, path):
    def function(cell, x, state, scale, number):
        mixed = cell.conv((cell.table(x) * scale).view(-1, 2, 2)).flatten(1) @ cell.linear.weight.softmax(0)
        h, count = plain(cell, mixed * number, state["h"]), state["count"] + (x > 3)
        return (cell.conv(h.view(-1, 2, 2)), h > 0, count), {"h": h, "count": count}

    def arguments(steps, rows):
        state = {"h": torch.randn(rows, 4), "count": torch.randint(5, [rows])}
        return torch.randint(9, [steps, rows]), state, torch.randn(rows, 4), 0.5

    assert_exports(torch_rnn.Scan(Written(function)), arguments, path, dynamo, has_flags=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_cell_may_make_its_first_state(dtype, path):
    layer = torch_rnn.Scan(Written(plain), batch_first=True).to(dtype)
    assert_exports(layer, lambda steps, rows: (torch.randn(steps, rows, 4, dtype=dtype), None), path, dynamo=False)


def test_one_cell_may_serve_two_scans(path):
    cell = Written(plain)
    layers = nn.ModuleList([torch_rnn.Scan(cell), torch_rnn.Scan(cell, reverse=True)])
    model, inputs = Calling(lambda layers, x, h: [layer(x, h) for layer in layers], layers).eval(), example(7, 3)
    export(model, example(5, 2), ["TB", "B"], path, dynamo=False)
    assert_close(run_file(path, inputs), model(*inputs), TOLERANCE)


@each_exporter
def test_noise_is_fresh_for_each_step_and_row(dynamo, path):
    def function(_, x, h):
        draws = [torch.rand_like(h), torch.empty_like(h).uniform_(1, 5), torch.normal(h + 1, 2)]
        return [*draws, F.dropout(h + 1, 0.2), torch.empty_like(h).exponential_(2)], h + x

    model = Calling(lambda layer, x, h: layer(x, h)[0], torch_rnn.Scan(Written(function))).eval()
    export(model, example(5, 2), ["TB", "B"], path, dynamo)
    draws = torch.stack(run_file(path, [torch.zeros(100, 50, 4), torch.zeros(50, 4)]))
    for axis in (1, 2):
        assert draws.var(axis).mean((1, 2)).tolist() == pytest.approx([1 / 12, 16 / 12, 4, 0.25, 0.25], rel=0.15)
    assert draws.mean((1, 2, 3)).tolist() == pytest.approx([0.5, 3, 1, 1, 0.5], rel=0.1)
    assert (draws.flatten(1).corrcoef() - torch.eye(5)).abs().max() < 0.06


@each_exporter
@pytest.mark.filterwarnings("ignore:.*The axis name")
def test_a_bare_scan_exports_with_its_keywords_and_its_parameters(dynamo, path):
    layer, axes = torch_rnn.Scan(Written(plain)).eval(), {"x": {0: "T", 1: "B"}, "state": {0: "B"}, "lengths": {0: "B"}}
    options = {"dynamic_shapes" if dynamo else "dynamic_axes": axes, "dynamo": dynamo, "verbose": False}
    keywords = {"lengths": torch.tensor([4, 2])}
    torch.onnx.export(layer, example(5, 2), path, kwargs=keywords, input_names=list(axes), **options)
    assert "cell.linear.bias" in [each.name for each in onnx.load(path).graph.initializer]
    inputs, lengths = example(7, 3), torch.tensor([1, 7, 0])
    assert_close(run_file(path, [*inputs, lengths]), layer(*inputs, lengths=lengths), TOLERANCE)
    with pytest.warns(UserWarning, match="no layer is made of the Scan node"):
        assert torch_rnn.onnx.load(path) == {}


def test_torchscript_takes_a_bare_scans_context_unless_it_is_ambiguous(path):
    layer = torch_rnn.Scan(Written(lambda cell, x, h, *context: plain(cell, x * sum(context), h))).eval()
    export(layer, [*example(5, 2), torch.randn(2, 4)], ["TB", "B", "B"], path, dynamo=False)
    inputs = *example(7, 3), torch.randn(3, 4)
    assert_close(run_file(path, inputs), layer(*inputs), TOLERANCE)
    with pytest.raises(NotImplementedError, match="cannot tell a bare Scan's context from its keywords"):
        export(layer, [*inputs, torch.tensor([1, 2, 3])], [""] * 4, path, dynamo=False)


def test_an_exported_program_converts_later_even_if_it_is_lowered(path):
    model = Calling(lambda layer, x, h, lengths: layer(x, h, lengths=lengths), torch_rnn.Scan(Written(plain))).eval()
    steps, rows = torch.export.Dim("steps"), torch.export.Dim("rows")
    shapes = (({0: steps, 1: rows}, {0: rows}, {0: rows}),)
    program = torch.export.export(model, (*example(5, 2), torch.tensor([5, 2])), dynamic_shapes=shapes)
    torch.onnx.export(program.run_decompositions(), f=path, verbose=False)
    inputs = *example(7, 3), torch.tensor([1, 7, 0])
    assert recurrent_nodes(path) == ["Scan"]
    assert_close(run_file(path, inputs), model(*inputs), TOLERANCE)


def packing(in_order):
    def function(layer, x, h, lengths, reset):
        y, h = layer(pack_padded_sequence(x, lengths, enforce_sorted=in_order), h, reset=reset)
        return [pad_packed_sequence(each)[0] for each in y], h

    cell = Written(lambda cell, x, h: ([2 * h, x], plain(cell, x, h)))
    return Calling(function, torch_rnn.Scan(cell, batch_first=not in_order, reverse=True)).eval()


@pytest.mark.parametrize("lengths", [[7, 3, 3], [3, 7, 5]])
def test_packed_input_exports_with_torchscript(lengths, path):
    model = packing(lengths[0] == 7)

    def arguments(steps, lengths):
        reset = torch.rand(steps, len(lengths)) < 0.3
        return *example(steps, len(lengths)), torch.tensor(lengths), reset.T if model.module.batch_first else reset

    export(model, arguments(5, [5, 2]), ["TB", "B", "B", "TB"], path, dynamo=False)
    inputs = arguments(7, lengths)
    assert_close(run_file(path, inputs), model(*inputs), TOLERANCE)


def test_the_default_exporter_refuses_packed_input_by_name(path):
    inputs = *example(5, 2), torch.tensor([5, 2]), torch.ones(5, 2)
    with pytest.raises(RuntimeError, match="packed input; pass padded input and lengths"):
        export(packing(True), inputs, [""] * 4, path, dynamo=True)


@each_exporter
def test_a_cell_that_is_not_fused_is_unrolled_only_on_request(dynamo, path):
    layer = torch_rnn.Scan(Written(lambda cell, x, h: plain(cell, x, h) - h.mean(0)))
    model, inputs = Calling(lambda layer, x, h: layer(x, h), layer).eval(), example(3, 2)
    with pytest.raises(RuntimeError, match=r"cannot export to ONNX as a Scan node, because .*test_scan.py"):
        export(model, inputs, ["", ""], path, dynamo)
    assert not path.exists()
    layer.backend = "loop"
    if dynamo:
        assert_close(run_file(export(model, inputs, ["", ""], path, dynamo), inputs), model(*inputs), TOLERANCE)
    else:
        with pytest.raises(NotImplementedError, match="backend='loop' asks for a loop"):
            export(model, inputs, ["TB", "B"], path, dynamo)


def test_torchscript_refuses_a_change_in_place_that_it_would_lose(path):
    cell = AdaptiveLif()
    with pytest.raises(NotImplementedError, match="changes a copy of a weight in place"):
        assert_exports(torch_rnn.Scan(cell), cell.example, path, dynamo=False)


@pytest.mark.parametrize(
    ("kind", "dynamo"), [*((kind, False) for kind in ("SLSTM", "MinGRU", "MinLSTM", "SRU", "LiGRU")), ("SRU", True)]
)
def test_a_modern_layer_exports_by_itself(kind, dynamo, path):
    layer = getattr(torch_rnn, kind)(3, 4, bidirectional=True).eval()
    export(layer, [torch.randn(5, 2, 3)], ["TB"], path, dynamo)
    assert recurrent_nodes(path) == ["Scan"] * 2
    x = torch.randn(7, 3, 3)
    assert_close(run_file(path, [x]), layer(x), TOLERANCE)


class Stacked(nn.Module):
    """Its state is [layers, B, H] or None, and all rows share its gain."""

    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.GRUCell(4, 4), nn.GRUCell(4, 4)])

    def forward(self, x, h, gain):
        first = self.cells[0](x * gain, None if h is None else h[0])
        second = self.cells[1](first, None if h is None else h[1])
        return second, torch.stack([first, second])


@pytest.mark.parametrize("has_state", [True, False])
def test_the_default_exporter_takes_layers_shared_context_and_a_first_state_of_none(path, has_state):
    layer, gain = torch_rnn.Scan(Stacked()).eval(), torch.randn(4)
    model = Calling(lambda layer, x, h: layer(x, h if has_state else None, gain), layer).eval()
    export(model, [torch.randn(5, 3, 4), torch.randn(2, 3, 4)], ["TB", "_B"], path, True)
    assert recurrent_nodes(path) == ["Scan"]
    x, h = torch.randn(9, 6, 4), torch.randn(2, 6, 4)
    with torch.no_grad():
        assert_close(run_file(path, [x, h]), model(x, h), TOLERANCE)


def test_the_default_exporter_takes_held_rows_of_a_fixed_size(path):
    def scaled(_, x, scale):
        return torch_rnn.Scan(lambda x, h: (x + h * scale).tanh())(x, torch.zeros_like(scale))

    model, inputs = Calling(scaled).eval(), [torch.randn(5, 3, 4), torch.randn(3, 4)]
    with pytest.raises(Exception, match="holds a tensor whose size is dynamic"):
        export(model, inputs, ["TB", "B"], path, True)
    assert recurrent_nodes(export(model, inputs, ["T", ""], path, True)) == ["Scan"]
    others = [torch.randn(9, 3, 4), torch.randn(3, 4)]
    assert_close(run_file(path, others), model(*others), TOLERANCE)


@each_exporter
def test_an_input_that_all_rows_share_is_refused_with_the_reason(path, dynamo):
    model = Calling(lambda layer, t, h: layer(t, h), torch_rnn.Scan(lambda t, h: (h * t).tanh())).eval()
    with pytest.raises(Exception, match="its rows share a value" if dynamo else "x must hold tensors"):
        torch.onnx.export(model, (torch.randn(5), torch.randn(3, 4)), path, dynamo=dynamo, verbose=False)
