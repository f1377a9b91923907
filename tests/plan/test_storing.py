"""Stored plans. The file format is read and written here a second time, from the manual."""

import contextlib
import io
import math
import os
import pickle
import random
import resource
import stat
import struct
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torch_rnn
from tests.layers.test_matches_reference import draw_layer
from tests.plan.test_plan import sequence
from tests.plan.test_scan import stored_and_loaded
from tests.support import ALL_KINDS, ROOT, assert_close, assert_identical, make
from tests.support.scan_cells import AdaptiveLif, Augru, GruD
from tests.support.scan_loop import tensors_in
from torch_rnn import Plan, Scan

MAGIC = b"\x89PLAN\r\n\x1a"
SIZES = {"text": 1, "bool": 1, "int8": 1, "int64": 8, "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


def entries_in(stored):
    """By name: the type, the sizes and the values' bytes."""
    assert struct.unpack("<8sIIQ", stored[:24]) == (MAGIC, 1, zlib.crc32(stored[24:]), len(stored))
    file, entries = io.BytesIO(stored[24:]), {}
    while length := file.read(1):
        name = file.read(length[0]).decode()
        kind = file.read(file.read(1)[0]).decode()
        sizes = [struct.unpack("<q", file.read(8))[0] for _ in range(file.read(1)[0])]
        entries[name] = kind, sizes, file.read(SIZES[kind] * math.prod(sizes))
    return entries


def sealed(body):
    return struct.pack("<8sIIQ", MAGIC, 1, zlib.crc32(body), 24 + len(body)) + body


def file_of(entries):
    def words(*texts):
        return b"".join(bytes([len(each)]) + each.encode() for each in texts)

    return sealed(
        b"".join(
            words(name, entry[0]) + struct.pack(f"<B{len(entry[1])}q", len(entry[1]), *entry[1]) + entry[2]
            for name, entry in entries.items()
            if entry is not None
        )
    )


def text(value):
    return "text", [len(value)], value.encode()


def integers(*values):
    return "int64", [len(values)], struct.pack(f"<{len(values)}q", *values)


def integer(value):
    return "int64", [], struct.pack("<q", value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.plan"


def bytes_of(plan, path):
    plan.save(path)
    return path.read_bytes()


def plan_from(stored, path):
    path.write_bytes(stored)
    return Plan.load(path)


def scan_plan(kind):
    cell = kind()
    example = cell.example(3, 2)
    return Plan(Scan(cell), 2, 3, example=example), example[:2]


@pytest.mark.parametrize("kind", ALL_KINDS)
@settings(max_examples=15)
@given(st.data(), st.sampled_from([torch.float64, torch.float32, torch.bfloat16]))
def test_a_loaded_layer_gives_the_same_bits(kind, data, dtype):
    layer = draw_layer(data.draw, kind).to(dtype)
    stored = data.draw(st.sampled_from([None, torch.float16])) if dtype == torch.float32 else None
    plan, x = Plan(layer, 3, 4, stored), sequence(layer, 4, 3)
    loaded = stored_and_loaded(plan)
    assert (repr(loaded), loaded.backend, loaded.persistent_bytes) == (repr(plan), "cpu", plan.persistent_bytes)
    assert_identical(loaded.run(x), plan.run(x))


def test_every_way_to_store_a_plan(path):
    plan, (x, state) = scan_plan(AdaptiveLif)
    loaded = [pickle.loads(pickle.dumps(plan, protocol)) for protocol in (1, 5)]
    torch.save({"plan": plan, "other": torch.ones(99)}, path)
    loaded += [Plan.load(path), torch.load(path, weights_only=True, map_location="cpu", mmap=True)["plan"]]
    stored = bytes_of(plan, path)
    for each in [*loaded, Plan.load(str(path))]:
        assert bytes_of(each, path) == stored
        results = each.run(x, state)
        assert_identical(tensors_in(results), tensors_in(plan.run(x, state)))
        assert (type(results[1]).__name__, results[1]._fields) == ("Neurons", state._fields)


@pytest.mark.usefixtures("_widened_bfloat16")
def test_a_file_does_not_depend_on_the_instruction_set(instruction_set, path):
    layer, x = make("GRU", 19, 35, reset_after=False, dtype=torch.float32), torch.randn(3, 1, 19)
    entries = entries_in(bytes_of(Plan(layer, 1, 3, torch.bfloat16), path))
    for index, weight in enumerate(layer.parameters()):
        weight.data = weight.data.bfloat16() if weight.dim() == 2 else weight.data
        values = weight.data.view(torch.uint8).numpy().tobytes()
        assert entries[f"weight.{index}"] == (str(weight.dtype)[6:], list(weight.shape), values)
    assert_close(Plan.load(path).run(x), layer.float()(x), 1e-5)


def test_released_plans_give_the_results_that_they_gave(instruction_set):
    paths = sorted((ROOT / "tests/released").glob("plans_*.pt"))
    paths.remove(ROOT / "tests/released/plans_step_2.pt")  # its entries differ, and test_rich_plans.py reads them
    assert paths
    for each in paths:
        for plan, arguments, expected in torch.load(each, weights_only=True):
            assert_close(tensors_in(plan.run(*arguments)), tensors_in(expected), 1e-5)


def test_each_cut_and_each_changed_byte_is_noticed(path):
    stored = bytes_of(Plan(torch_rnn.RNN(1, 2)), path)
    for place in range(len(stored)):
        with pytest.raises(ValueError, match="cut short" if place else "no stored plan"):
            plan_from(stored[:place], path)
        with pytest.raises(ValueError, match=r"no stored plan|version|checksum|cut short|too long"):
            plan_from(stored[:place] + bytes([stored[place] ^ 1 << place % 8]) + stored[place + 1 :], path)
    with pytest.raises(ValueError, match="too long"):
        plan_from(stored + b"\n", path)


def test_damaged_archives_and_other_files(path):
    plan = Plan(torch_rnn.GRU(3, 4))
    torch.save(plan, path)
    archive = path.read_bytes()
    place = archive.index(MAGIC) + 99
    path.write_bytes(archive[:place] + b"?" + archive[place + 1 :])
    for load in (Plan.load, torch.load):
        with pytest.raises(ValueError, match="has been altered or damaged"):
            load(path)
    with pytest.raises(ValueError, match="is cut short or damaged"):
        plan_from(archive[:-50], path)
    for content, count in [(torch.ones(50), 0), ([plan, Plan(torch_rnn.GRU(3, 4))], 2)]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=f"must hold one plan, as torch.save wrote it, and holds {count}"):
            Plan.load(path)
    for use, message in [
        (lambda: Plan.load(path.parent / "absent"), "cannot read .*No such file"),
        (lambda: Plan.load(path.parent), "cannot read .*directory"),
        (lambda: plan.save(path / "below"), "cannot write .*Not a directory"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            use()
    torch.save(plan, path)
    with pytest.raises(ValueError, match="with values"):
        torch.load(path, map_location="meta")


def test_entries_that_do_not_fit_are_named(path):
    layer = entries_in(bytes_of(Plan(torch_rnn.GRU(3, 4)), path))
    scan = entries_in(bytes_of(scan_plan(Augru)[0], path))
    lookup = next(name for name, each in scan.items() if name.startswith("feed") and each[2][:8] == bytes(8))
    assert plan_from(file_of(layer | {"python": None}), path).backend == "cpu"
    for entries, changes, message in [
        (layer, {"weight.0": ("float32", [2**40, 2**10], b"")}, "goes past its end"),
        (layer, {"weight.0": ("float32", [2**62, 8], b"")}, "impossible size"),
        (
            layer,
            {"weight.0": ("uint8", [12, 3], bytes(36))},
            "does not read the type uint8 of the stored entry 'weight.0'",
        ),
        (layer, {"scale.0": ("float32", [12], bytes(48))}, "does not know the stored entry 'scale.0'; a newer one may"),
        (layer, {"weight.3": None}, "weights must hold 4"),
        (layer, {"weight.1": layer["weight.0"]}, "weight_hh_l0.* must have shape"),
        (layer, {"option.num_layers": integer(2**20)}, "weights must hold"),
        (layer, {"option.num_layers": text("2")}, "'option.num_layers' must be of type int"),
        (layer, {"batch_size": integer(2**40)}, "batch_size must lie in"),
        (layer, {"kind": None}, "'kind' must be present"),
        (layer, {"dtype": text("float16"), "stored_dtype": text("float16")}, "'weight.0' must be of the plan's dtype"),
        (layer, {"python": scan["python"]}, "'python' must be"),
        (scan, {"python": layer["python"]}, "'python' must be"),
        (scan, {"python": text("[" * 5000)}, "'python' cannot be read"),
        (scan, {"step": text("step 3")}, "version 1"),
        (scan, {"weight.0": scan["table.0"]}, "'weight.0' must be of the shape"),
        (scan, {"state.0.shape": integers(13)}, "'step' must be one with the states"),
        (scan, {"layers": integer(2**62)}, "'step' must be one with the states"),
        (scan, {"output.0.shape": integers(2**40, 2**40)}, "a row of output must have 1 to"),
        (scan, {"weight.0": text("weight.0")}, "'weight.0' must be a tensor, or the name of a matrix"),
        (scan, {"weight.0": text("absent.T")}, "'weight.0' must be a tensor, or the name of a matrix"),
        (scan, {"initial_state.0": ("float32", [1, 1], bytes(4))}, "'initial_state.0' must be one row of that state"),
        (scan, {"sources": integers(1)}, "'sources' must be"),
        (scan, {"input.0.dtype": text("float32")}, "an input, a table and a key"),
        (scan, {lookup: integers(0, 0, 1, 0)}, "an input, a table and a key"),
        (scan, {lookup: None}, "as wide as the step's input"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            plan_from(file_of(entries | changes), path)


@pytest.mark.parametrize("kind", [Augru, GruD])
def test_damage_under_a_good_checksum_never_crashes(kind, path):
    plan, arguments = scan_plan(kind)
    stored, chance, refused = bytes_of(plan, path), random.Random(0), 0
    description = stored.index(b"weight.0") - 24
    for _ in range(400):
        body = bytearray(stored[24:])
        body[chance.randrange(description)] = chance.choice([0, 1, 2, 9, 48, 57, 127, 255])
        try:
            plan_from(sealed(body), path).run(*arguments)
        except (ValueError, RuntimeError, TypeError, IndexError):
            refused += 1
    assert 200 < refused < 400


def test_a_value_that_has_no_stored_form_is_refused():
    x = torch.zeros(1, 1, 2), torch.float32
    plan = Plan(Scan(lambda x, h: h + x[0]), example=(x, x[0][0]))
    with pytest.raises(TypeError, match="cannot be stored, since its input, state or output holds a dtype"):
        pickle.dumps(plan)


@contextlib.contextmanager
def room_for(size):
    """A write past this size fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [0, 100, 20_000])
def test_a_save_that_fails_leaves_the_old_file_whole_and_nothing_else(room, path):
    old, plan = bytes_of(Plan(torch_rnn.GRU(3, 4)), path), Plan(torch_rnn.GRU(32, 32))
    (link := path.with_name("link")).symlink_to(path.name)
    for each in (path, link, path.with_name("new")):
        with pytest.raises(RuntimeError, match=r"cannot write .*File too large"), room_for(room):
            plan.save(each)
    with pytest.raises(ValueError, match="path must not hold a null byte"):
        plan.save(f"{path}\0.new")
    assert path.read_bytes() == old
    assert set(path.parent.iterdir()) == {path, link}


def test_a_save_keeps_links_permissions_pipes_and_open_readers(path):
    first, second = Plan(torch_rnn.GRU(3, 4)), Plan(torch_rnn.LSTM(3, 4))
    link, plain, pipe = path.with_name("l" * 255), path.with_name("plain"), path.with_name("pipe")
    link.symlink_to(path.name)
    old = bytes_of(first, link)
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    with path.open("rb") as reader:
        second.save(link)
        assert reader.read() == old
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode), repr(Plan.load(path))) == (True, 0o640, repr(second))
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        first.save(pipe)
        assert reader.read() == old


class Tied(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.mix = step, nn.Linear(96, 96)

    def forward(self, x, h):
        return self.step(self.mix, x, h)


def runge_kutta(mix, x, h):
    slopes = [torch.zeros_like(h)]
    for share in (0, 0.5, 0.5, 1):
        slopes.append(mix(h + share * slopes[-1]).tanh() + x)
    return h + (slopes[1] + 2 * slopes[2] + 2 * slopes[3] + slopes[4]) / 6


def there_and_back(mix, x, h):
    return ((mix(h).tanh() + x) @ mix.weight).tanh()


def embedding_and_head(mix, word, h):
    h = (h + nn.functional.embedding(word, mix.weight)).tanh()
    return mix(h), h


@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        *((runge_kutta, each) for each in (torch.float32, torch.bfloat16, torch.int8)),
        (there_and_back, torch.float32),
        (embedding_and_head, torch.float32),
    ],
)
def test_a_matrix_is_stored_once_however_often_the_cell_uses_it(step, dtype, path):
    example = torch.randint(96, (3, 2)) if step is embedding_and_head else torch.randn(3, 2, 96), torch.randn(2, 96)
    plan = Plan(Scan(Tied(step)), 2, 3, dtype, example=example)
    stored = bytes_of(plan, path)
    assert [kind for kind, sizes, _ in entries_in(stored).values() if sizes == [96, 96]] == [str(dtype)[6:]]
    assert_identical(Plan.load(path).run(*example), plan.run(*example))
    assert bytes_of(Plan.load(path), path) == stored


def test_layers_that_share_a_matrix_store_it_once_and_one_other_bit_counts(path):
    layer, x = torch_rnn.GRU(4, 4, num_layers=2), torch.randn(1, 4)
    layer.weight_ih_l0.data[-1, -1] = 0
    layer.weight_hh_l0 = layer.weight_ih_l1 = layer.weight_ih_l0
    layer.weight_hh_l1.data.copy_(layer.weight_ih_l0)[-1, -1] = -0.0
    entries = entries_in(bytes_of(Plan(layer), path))
    assert [entries["weight.1"], entries["weight.4"], entries["weight.5"][0]] == [*[text("weight.0")] * 2, "float32"]
    assert_close(Plan.load(path).run(x)[0], layer(x)[0], 1e-6)
