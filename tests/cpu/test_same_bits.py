"""What does not change a single bit of the CPU engine's results."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch_rnn
from tests.support import ALL_KINDS, assert_close, assert_identical, make, outcome, partitioned, twins, values

VARIANTS = [
    *((kind, {}) for kind in ALL_KINDS),
    ("LSTM", {"layer_norm": True, "proj_size": 21, "num_layers": 2}),
    ("LSTM", {"peephole": True, "clip": 2.0, "bidirectional": True}),
    ("GRU", {"reset_after": False, "layer_norm": True}),
    ("GRU", {"zoneout": 0.3, "bidirectional": True, "num_layers": 2}),
]
each_variant = pytest.mark.parametrize(("kind", "options"), VARIANTS, ids=str)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def row_of(results, row, steps):
    output, states = results
    return [output[:steps, row], *(state[:, row] for state in (states if isinstance(states, tuple) else [states]))]


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [*((*each, torch.float32) for each in VARIANTS), ("LSTM", {}, torch.float64), ("GRU", {}, torch.bfloat16)],
    ids=str,
)
@torch.no_grad()
def test_a_row_has_the_same_bits_in_any_batch(deterministic, instruction_set, kind, options, dtype):
    layer = make(kind, 45, 70, backend="cpu", dtype=dtype, **options).eval()
    x, lengths = torch.randn(10, 23, 45, dtype=dtype), torch.tensor([10, 1, 4] + [10] * 20)
    with partitioned((1, 1, 1)):
        batches = [layer(x, lengths=lengths), layer(x[:, :3], lengths=lengths[:3])]
    with partitioned((1, 1, 2)):
        output, states = layer(pack_padded_sequence(x[:, :7], lengths[:7], enforce_sorted=False))
    batches.append((pad_packed_sequence(output)[0], states))
    for row, steps in enumerate(lengths[:3].tolist()):
        alone = row_of(layer(x[:steps, row : row + 1]), 0, steps)
        for batch in batches:
            assert_identical(row_of(batch, row, steps), alone)


@pytest.mark.parametrize(("inputs", "hidden"), [(300, 130), (1601, 260)], ids=["near", "far, summed in parts"])
def test_a_row_has_the_same_bits_in_a_cell_a_plan_and_a_stream(deterministic, inputs, hidden):
    layer, cell = torch_rnn.LSTM(inputs, hidden), torch_rnn.LSTMCell(inputs, hidden)
    cell.load_state_dict({name.removesuffix("_l0"): each for name, each in layer.state_dict().items()})
    x = torch.randn(10, 40, inputs)
    with partitioned((1, 2, 1)):
        expected = layer(x)[0][:, :1]
    plan = torch_rnn.Plan(layer.eval(), batch_size=1, max_steps=10)
    stream, states = plan.stream(), [None]
    for frame in x[:, :1]:
        states.append(cell(frame, states[-1]))
    assert_identical(layer(x[:, :1])[0], expected)
    assert_identical(torch.stack([h for h, _ in states[1:]]), expected)
    assert_identical(plan.run(x[:, :1])[0], expected)
    assert_identical(torch.cat([stream(part) for part in x[:, :1].split([1, 6, 3])]), expected)


@torch.no_grad()
def test_what_follows_a_reset_has_the_bits_of_a_sequence_of_its_own(deterministic):
    layer, x, reset = torch_rnn.GRU(45, 70), torch.randn(30, 2, 45), torch.zeros(30, 2, dtype=torch.bool)
    reset[27, 0] = True
    assert_identical(layer(x, reset=reset)[0][27:, :1], layer(x[27:, :1])[0])


@pytest.fixture
def pretend_crowding():
    threads = torch.get_num_threads()
    yield torch_rnn._C._testing.pretend_crowding
    torch.set_num_threads(threads)


@each_variant
@pytest.mark.parametrize(("steps", "rows", "hidden"), [(30, 1, 250), (20, 24, 48)])
def test_a_crowded_machine_gives_the_bits_of_an_idle_one(pretend_crowding, kind, options, steps, rows, hidden):
    torch.set_num_threads(4)
    layer, x = (
        make(kind, 64, hidden, dtype=torch.float32, **options).eval(),
        values(steps, rows, 64, dtype=torch.float32),
    )
    pretend_crowding(False)
    expected = outcome(layer, x)
    pretend_crowding(True)
    assert_identical(outcome(layer, x), expected)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("crowded", [False, True])
def test_a_short_call_starts_no_team_on_a_crowded_machine(pretend_crowding, crowded):
    layer, x = torch_rnn.GRU(64, 64), torch.randn(20, 16, 64)

    def new_threads():  # each caller gets a pool of its own when it first starts a team
        torch.set_num_threads(2)
        before = set(os.listdir("/proc/self/task"))
        layer(x)
        return set(os.listdir("/proc/self/task")) - before

    pretend_crowding(crowded)
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(new_threads).result()) == (0 if crowded else 1)


@pytest.mark.parametrize("rate", [1e-9, 0.1, 0.5, 1.0])
@pytest.mark.parametrize(("drawn_before", "rows"), [(0, 5), (7, 5), (0, 624), (623, 1)])  # the generator has 624 words
def test_zoneout_draws_what_torch_rand_would(rate, drawn_before, rows):
    layer, x = make("GRU", 3, 50, zoneout=rate), values(4, rows, 3)

    def given_mask(x):
        return torch_rnn.functional.gru(x, None, [*layer.parameters()], zoneout_mask=torch.rand(1, 4, rows, 50) < rate)

    def between_draws(call):
        torch.manual_seed(3)
        return [torch.rand(drawn_before), call(x), torch.get_rng_state()]

    assert_identical(between_draws(layer), between_draws(given_mask))


@pytest.mark.parametrize("hidden", [5, 20, 24, 36, 50, 72])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_inference_without_padding_between_the_gates_keeps_the_bits(kind, hidden, instruction_set):
    ours, theirs = twins(kind, 7, hidden, dtype=torch.float32)
    x = torch.randn(5, 13, 7)
    padded = ours(x)[0].detach()  # which saves, and so pads
    assert_close(outcome(ours, x), outcome(theirs, x), 1e-5)
    assert_close([padded], [theirs(x)[0]], 1e-5)
    for partition in [(1, 1, 1), (1, 1, 2)]:
        with partitioned(partition), torch.no_grad():
            plan = torch_rnn.Plan(ours.eval(), batch_size=13, max_steps=5)
            assert_identical([ours(x)[0], plan.run(x)[0], plan.run(x[:, :1])[0]], [padded, padded, padded[:, :1]])
