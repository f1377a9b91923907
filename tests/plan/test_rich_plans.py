"""Cells with matrices, attention, convolutions and calls of ATen, as stored plans."""

import pytest
import torch

from tests.support import ROOT, assert_close
from tests.support.rich_cells import RICH, SHARED, make
from tests.support.scan_loop import loop, tensors_in
from torch_rnn import Plan, Scan


@pytest.mark.parametrize("name", [*SHARED, *(each for each in RICH if each != "depthwise_frames")])
def test_a_stored_plan_equals_the_loop(name, tmp_path):
    cell = make(name)
    x, state, *context = arguments = cell.example(4, 2)
    Plan(Scan(cell), example=arguments, batch_size=x.shape[1], max_steps=4).save(tmp_path / "plan")
    with torch.no_grad():
        actual, expected = Plan.load(tmp_path / "plan").run(x, state), loop(cell, x, state, *context)
    assert_close(*([each.double() for each in tensors_in(found)] for found in (actual, expected)), 2e-4)


def test_released_plans_with_views_and_calls_give_the_results_that_they_gave():
    for plan, x, state, expected in torch.load(ROOT / "tests/released/plans_step_2.pt", weights_only=True):
        assert_close(*([each.double() for each in tensors_in(found)] for found in (plan.run(x, state), expected)), 1e-4)
