"""Cells with matrices, attention, convolutions, calls of ATen and narrow values give what the loop gives."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import einops
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch_rnn
from tests.support import assert_close, assert_identical, partitioned
from tests.support.rich_cells import RICH, SHARED, make
from tests.support.scan_loop import as_leaves, assert_same_outcome, loop, outcome, tensors_in
from torch_rnn import Scan
from torch_rnn._scan.runtime.evaluation import taking

ALL = [*RICH, *SHARED]


@functools.cache
def scan_of(name, dtype=torch.float64):
    return Scan(make(name).to(dtype), backend="cpu")


def case(name, steps=4, batch=3):
    layer = scan_of(name)
    arguments = as_leaves(layer.cell.example(steps, batch))
    return layer, arguments, [arguments, list(layer.parameters())]


def details(layer, *arguments, **keywords):
    return torch_rnn.explain(layer, *arguments, **keywords).details


@pytest.mark.parametrize("name", ALL)
def test_it_equals_the_loop(name, instruction_set):
    layer, arguments, sources = case(name)
    assert_same_outcome(layer(*arguments), loop(layer.cell, *arguments), sources)


@pytest.mark.parametrize("partition", [(1, 2, 1), (1, 1, 3), (1, 2, 2)])
@pytest.mark.parametrize("name", ALL)
def test_also_with_masks_and_resets_on_several_threads(name, partition):
    layer, arguments, sources = case(name, 5, 4)
    mask, reset = (torch.rand(tensors_in(arguments)[0].shape[:2]) < chance for chance in (0.7, 0.3))
    mask[:, 0], reset = (
        True,
        reset if partition[1] == 2 and name not in ("routed", "viterbi", "statistics") else None,
    )  # zeros tie
    with partitioned(partition):
        actual = layer(*arguments, mask=mask, reset=reset)
        assert_same_outcome(actual, loop(layer.cell, *arguments, active=mask, reset=reset), sources)


@pytest.mark.parametrize("name", ALL)
def test_float32_inference_is_close_and_a_row_does_not_depend_on_its_batch(name, instruction_set):
    layer = scan_of(name, torch.float32)
    cell, arguments = layer.cell, layer.cell.example(3, 5)
    with torch.no_grad():
        actual = tensors_in(layer(*arguments))
        assert_close(
            [each.float() for each in actual], [each.float() for each in tensors_in(loop(cell, *arguments))], 2e-4
        )
        if name in ("odd_memory", "decaying_memory", "Crf"):
            with partitioned((1, 5, 1)):
                assert_identical(tensors_in(layer(*arguments)), actual)


@pytest.mark.parametrize("name", ["down_and_up", "decaying_memory", "ordered_gates"])
def test_16_bits_and_autocast_are_fused(name):
    cell = make(name)
    arguments = cell.example(2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch_rnn.explain(Scan(cell), *arguments).backend == "cpu"
    narrow = as_leaves(arguments, torch.bfloat16)
    assert Scan(cell.bfloat16(), backend="cpu")(*narrow)[1][0].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["DeltaNet", "MLstm", "Selective", "Crf", "AttentionDecoder"])
def test_no_broadcast_and_no_term_of_a_sum_is_saved(name):
    cell = make(name, 128)
    arguments = as_leaves(cell.example(2, 2), torch.float32)
    text = details(Scan(cell), *arguments)
    states = sum(each[0].numel() for each in tensors_in(arguments[1]))
    assert int(text.split("Saved for each token: ")[1].split()[0]) < states + 12 * 128
    assert " sums" in text.split("In each step")[1].splitlines()[0]


def saved_bytes(run):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda each: each):
        results = run()
    return sum(storages.values()), results


@pytest.mark.parametrize("name", ["DeltaNet", "MLstm"])
def test_a_long_call_keeps_checkpoints_of_its_matrix(name):
    cell = make(name, 64).double()
    layer, arguments = Scan(cell, backend="cpu"), as_leaves(cell.example(260, 1))
    assert "checkpoints" in details(layer, *arguments)
    assert "checkpoints" not in details(layer, arguments[0][:40], arguments[1])
    (ours, actual), (theirs, expected) = (
        saved_bytes(lambda: layer(*arguments)),
        saved_bytes(lambda: loop(cell, *arguments)),
    )
    assert ours < theirs / 10
    assert_same_outcome(actual, expected, [arguments, list(cell.parameters())], 1e-8)


def test_a_wide_context_is_read_in_place_unless_there_are_resets():
    layer, arguments, _ = case("located_attention")
    assert "Context read in place: 640 numbers" in details(layer, *arguments)
    assert "in place" not in details(layer, *arguments, reset=torch.zeros(4, 3, dtype=torch.bool))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["located_attention", "gated_frames"])
def test_packed_input_and_recomputation(name, reverse):
    plain, (x, *rest), sources = case(name, 200, 3)
    lengths, layer = torch.tensor([70, 200, 3]), Scan(plain.cell, reverse=reverse, backend="cpu", recompute=True)
    y, state = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), *rest)
    actual = [pad_packed_sequence(each)[0] for each in (y if name == "located_attention" else [y])], state
    expected = Scan(plain.cell, reverse=reverse, backend="loop")(x, *rest, lengths=lengths)
    assert_close(outcome(actual, sources), outcome(expected, sources), 1e-8)


@pytest.mark.parametrize(("batch", "lanes"), [(16, 16), (37, 16), (256, 64), (300, 64)])
@pytest.mark.parametrize("name", ["buckets", "tiny_matrices"])
def test_narrow_rows_are_folded(name, batch, lanes):
    layer, arguments, sources = case(name, 3, batch)
    assert f"Folded into each row: {lanes} rows" in details(layer, *arguments)
    for _ in range(2):
        assert_same_outcome(actual := layer(*arguments), loop(layer.cell, *arguments), sources)
    assert all(each.is_contiguous() for each in tensors_in(actual))
    assert "Folded" not in details(layer, *arguments, lengths=[3] * batch)


def test_folded_rows_keep_their_integers_noise_and_checks():
    def step(x, state):
        level, count = state
        assert (x < 100).all()
        return F.dropout(level, 0.5), (level + x, count + (x > 0))

    layer, x = Scan(step, backend="cpu"), torch.randn(6, 70)
    first = torch.ones(70), torch.full([70], 2**40)
    assert "Folded" in details(layer, x, first)
    y, (level, count) = layer(x, first)
    assert torch.equal(count, 2**40 + (x > 0).sum(0))
    assert_close([level], [1 + x.sum(0)], 1e-5)
    assert set(y[0].tolist()) == {0, 2}
    x[4, 69] = 200
    with pytest.raises(AssertionError):
        layer(x, first)


def test_a_large_convolution_goes_to_aten():
    def step(x, h):
        return h[:, 0, 0], F.conv2d(h + x[..., None, None], weight, padding=3).tanh()

    weight = (torch.randn(8, 8, 7, 7, dtype=torch.float64) / 20).requires_grad_()
    arguments = as_leaves((torch.randn(2, 2, 8), torch.randn(2, 8, 27, 27)))
    with torch.profiler.profile() as profile, partitioned((1, 1, 1)):
        actual = Scan(step, backend="cpu")(*arguments)
    assert [each.name for each in profile.events()].count("aten::convolution") == 2
    assert_same_outcome(actual, loop(step, *arguments), [arguments, weight])


def test_many_narrow_rows_that_call_aten_are_left_to_the_loop_unless_a_backend_is_named():
    cell = make("ordered_gates")
    many, few = cell.example(2, 1024), cell.example(2, 1023)
    assert "the loop is faster" in torch_rnn.explain(Scan(cell), *many).reason
    assert torch_rnn.explain(Scan(cell), *few).backend == "cpu"
    assert_same_outcome(Scan(cell, backend="cpu")(*many), loop(cell, *many), list(cell.parameters()), 1e-4)


def test_threads_that_aten_starts_keep_their_denormals():
    weight, tiny, x = torch.randn(8, 8, 3, 3), torch.full([400_000], 1e-40), torch.randn(3, 1, 8, 24, 24)
    layer = Scan(lambda x, h: (h, F.conv_transpose2d(x + h, weight, padding=1).tanh()), backend="cpu")
    layer(x, x[0])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(layer, x, x[0]).result()
        assert pool.submit(lambda: (tiny * 2).count_nonzero()).result() == len(tiny)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda x, h: (h, h + torch.linalg.inv(h * 0 + x.diag_embed())), torch.linalg.LinAlgError),
        (lambda x, h: (h, h + torch.linalg.cholesky(h * 0 + x.diag_embed())), torch.linalg.LinAlgError),
        (lambda x, h: (h, F.embedding((h[:, 0] * 0 + x).long() - 1, torch.ones(5000, 2))), IndexError),
        (lambda x, h: (h, h.scatter_add(1, (h * 0 + x[:, None]).long() - 1, h)), RuntimeError),
    ],
)
def test_a_call_raises_where_the_loop_does(step, error):
    layer, x, h = Scan(step, backend="cpu"), torch.ones(6, 3, 2), torch.rand(3, 2, 2)
    assert_close(layer(x, h), loop(step, x, h), 1e-5)
    x[5, 1, 0] = 0
    with pytest.raises(error):
        layer(x, h)
    lengths = torch.tensor([6, 5, 6])
    assert layer(x, h, lengths=lengths)[1].isfinite().all()


def test_infinities_and_nan_stay_where_the_loop_has_them():
    layer, (x, alpha), _ = case("Crf")
    with torch.no_grad():
        alpha[0, 1:], alpha[1], alpha[2, 3] = -torch.inf, -torch.inf, torch.nan
        torch.testing.assert_close(layer(x, alpha), loop(layer.cell, x, alpha), equal_nan=True)


@pytest.mark.parametrize("name", [*SHARED, "kalman", "large_vocabulary"])
def test_it_compiles(name):
    layer, arguments, sources = case(name)
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: layer(*given), backend="aot_eager", fullgraph=True)
    assert_same_outcome(compiled(*arguments), loop(layer.cell, *arguments), sources)


@pytest.mark.parametrize("name", ["gated_frames", "odd_memory", "kalman"])
def test_second_derivatives(name):
    layer, (x, state), _ = case(name, 2)

    def second(run):
        (first,) = torch.autograd.grad(run(x, state)[1][0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), list(layer.parameters()))

    assert_close(second(layer), second(functools.partial(loop, layer.cell)), 1e-9)


def test_all_products_of_a_chunk_stay_in_the_engine_and_call_no_operator():
    layer, arguments, sources = case("chunked_attention")
    assert not any("in torch" in each and "matmul" in each for each in details(layer, *arguments).splitlines())
    layer(*arguments)
    with torch.profiler.profile() as profile:
        outcome(layer(*arguments), sources)
    assert not {"aten::bmm", "aten::index_select"} & {each.name for each in profile.events()}


def test_a_solve_after_the_steps_runs_once_for_its_result_and_its_check():
    def step(x, h):
        h = h / 2 + x[:, None] * x[:, :, None]
        return torch.linalg.solve(h + torch.eye(3), x[..., None]), h

    layer, x, h = Scan(step, backend="cpu"), torch.randn(4, 2, 3), torch.zeros(2, 3, 3)
    assert_close(layer(x, h), loop(step, x, h), 1e-5)
    with torch.profiler.profile() as profile:
        layer(x, h)
    assert sum(each.name == "aten::_linalg_solve_ex" for each in profile.events()) == 1


def test_a_matrix_is_read_and_updated_in_one_pass():
    def step(x, h):
        return (h * x[..., None]).sum(1), h * x.sigmoid()[..., None] + x[..., None] * x[:, None]

    layer, arguments = Scan(step, backend="cpu"), as_leaves((torch.randn(4, 3, 32), torch.randn(3, 32, 32)))
    assert_same_outcome(layer(*arguments), loop(step, *arguments), arguments)
    assert details(layer, *arguments).count(" on 1024") == 1


def test_torch_takes_any_slices_of_an_inputs_axes_in_any_order():
    draw, row = random.Random(0), torch.arange(2 * 5 * 6 * 8.0)
    for _ in range(300):
        shaped = row.view(draw.sample([2, 5, 6, 8], 4))[..., : draw.randint(2, 8) : draw.randint(1, 2)]
        shaped = shaped[tuple(slice(draw.randint(0, 1), None) for _ in range(3))].permute(draw.sample(range(4), 4))
        units = (shaped.flatten() - shaped.min() * draw.choice([0, 0, 0.5])).long()
        rows = torch.stack([row, -row])
        assert_identical(taking(tuple(units.tolist()), len(row))(rows), rows[:, units])


def test_a_step_may_be_the_first_to_use_einops(monkeypatch):
    for name in ("_type2backend", "_loaded_backends"):
        monkeypatch.setattr(f"einops._backends.{name}", {})

    def step(x, h):
        return (h := (h + einops.rearrange(x, "b (h d) -> b d h", h=2)).tanh()), h

    x, h = torch.randn(4, 3, 8), torch.zeros(3, 4, 2)
    assert_close(Scan(step, backend="cpu")(x, h), loop(step, x, h), 1e-5)


@pytest.mark.parametrize("sizes", [(16, 32, 16), (8, 17, 67), (101, 9, 11), (8, 800, 9), (13, 50, 80)])
def test_a_product_of_two_matrices_of_a_row_has_any_sizes(sizes, instruction_set):
    def step(x, h):
        h = (x @ h / sizes[1]).sin().mean(2, keepdim=True) + h / 2
        return x @ h, h

    rows, depth, columns = sizes
    arguments = as_leaves((torch.randn(2, 3, 2, rows, depth), torch.randn(3, 2, depth, columns)))
    layer = Scan(step, backend="cpu")
    assert_same_outcome(layer(*arguments), loop(step, *arguments), arguments)
    assert details(layer, *arguments).count("matmul") == 2
