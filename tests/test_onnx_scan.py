"""An exported Scan equals the eager one in ONNX Runtime, at other lengths and batches than the traced ones."""

import copy

import pytest
import torch
from onnx_support import Calling, export, recurrent_nodes, run_file
from scan_loop import as_leaves
from support import assert_close
from test_scan_cells import NAMES, layer_of
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import torch_rnn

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

    def tensors_in(tree):
        return [each for each in tree_leaves(tree) if torch.is_tensor(each)]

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
        actual, expected = run_file(path, inputs), model(*inputs)
        assert [each.dtype for each in actual] == [each.dtype for each in expected]
        assert_close([each.double() for each in actual], [each.double() for each in expected], TOLERANCE)


import os
# The default exporter takes a second or two for each.
FOR_BOTH = NAMES if os.environ.get("ALL") else ["GruD", "Greedy", "WorldModel"]


@pytest.mark.parametrize("has_flags", [False, True])
@pytest.mark.parametrize(("name", "dynamo"), [(name, False) for name in NAMES] + [(name, True) for name in FOR_BOTH])
def test_a_cell_becomes_one_scan_node(name, dynamo, has_flags, path):
    cell, number = copy.deepcopy(layer_of(name).cell).float(), NAMES.index(name)
    layer = torch_rnn.Scan(cell, batch_first=number % 2 == 1, reverse=number % 3 == 1)
    assert_exports(layer, cell.example, path, dynamo, has_flags)
