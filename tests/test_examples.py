import math
import re
import sys
import unicodedata

import pytest
import torch
from support import ROOT, run_python

sys.path.insert(0, str(ROOT / "examples"))

import language_model
import river_flow

TEXT = "Où est la bibliothèque ? Elle est à côté de l’école, près du café.\nNous y allons après le déjeuner.\n" * 30


def test_the_demo_learns_on_the_fused_engine_and_follows_torch():
    result = run_python("examples/language_model.py", "--steps", 40)
    assert "trained on its 'cpu' backend" in result.stdout
    assert "100%" in result.stderr
    ours, theirs = map(float, re.findall(r"^torch\S+ +(\d\.\d+)", result.stdout, re.MULTILINE))
    assert ours == pytest.approx(theirs, abs=0.002)
    assert ours < 3.2
    assert len(result.stdout.partition("held-out characters:")[2]) > 400


@pytest.mark.parametrize("cell", ["slstm", "mingru", "minlstm", "sru", "ligru"])
def test_the_demo_trains_a_modern_cell_beside_its_loop(cell, monkeypatch, capsys):
    for name, size in {"WINDOW": 20, "HIDDEN": 32, "SAMPLE_LENGTH": 20}.items():
        monkeypatch.setattr(language_model, name, size)
    monkeypatch.setattr(sys, "argv", ["demo", "--cell", cell, "--steps", "20"])
    language_model.main()
    printed = capsys.readouterr().out
    assert "trained on its 'cpu' backend" in printed
    ours, loop = map(float, re.findall(r"^(?:torch_rnn|loop) +(\d\.\d+)", printed, re.MULTILINE))
    assert ours == pytest.approx(loop, abs=0.002)
    assert ours < math.log(int(re.search(r"(\d+) distinct", printed)[1])) - 0.2


def test_the_demo_takes_the_shortest_text_and_refuses_a_shorter_one(tmp_path):
    path = tmp_path / "my text.txt"
    path.write_text(TEXT[:2000], encoding="utf-8")
    assert "2,000 characters" in run_python("examples/language_model.py", path, "--steps", 1, "--cell", "gru").stdout
    path.write_text(TEXT[:1999], encoding="utf-8")
    result = run_python("examples/language_model.py", path)
    assert (result.returncode, result.stderr) == (
        1,
        f"error: {path} is too short: it has 1999 characters, and needs 2000\n",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_ending):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", line_ending).encode(encoding))
    assert language_model.read_text(tmp_path / "text", None) == TEXT


def test_decomposed_accents_and_a_named_encoding(tmp_path):
    (tmp_path / "text").write_text(unicodedata.normalize("NFD", TEXT), encoding="utf-8")
    assert language_model.read_text(tmp_path / "text", None) == TEXT
    (tmp_path / "text").write_text(TEXT, encoding="mac_roman")
    assert language_model.read_text(tmp_path / "text", "mac_roman") == TEXT


def test_an_unreadable_file_gets_a_clear_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "binary").write_bytes(bytes(range(256)) * 20)
    for name, options, message in [
        ("missing", [], "No such file"),
        (".", [], "Is a directory"),
        ("binary", [], "is not plain text"),
        ("binary", ["--encoding", "utf-8"], "is not plain text in utf-8"),
        ("binary", ["--encoding", "utf-9"], "utf-9"),
    ]:
        monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path / name), *options])
        with pytest.raises(SystemExit):
            language_model.read_arguments()
        assert re.match(f"error: cannot read .*{message}", capsys.readouterr().err)


def test_the_ppo_update_agrees_with_the_loop():
    result = run_python("examples/recurrent_ppo.py")
    assert "all gradients agreed" in result.stdout, result.stderr


def made_up_river(days):
    """Half of each day's rain enters one linear reservoir. At 86.4 km², a mm a day is a m³/s."""
    lines, store = ["tmean,Prec,Q", "# °C,mm,m³/s"], 0
    for rain in (10 * torch.rand(days) ** 4).tolist():
        lines.append(f"12,{rain},{0.2 * store}")
        store = 0.8 * store + 0.5 * rain
    return "\n".join(lines)


def test_the_river_example_fuses_its_cell_learns_and_plots(tmp_path, monkeypatch, capsys):
    (tmp_path / "river.csv").write_text(made_up_river(1095), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["river_flow", "river.csv", "--area", "86.4", "--steps", "100"])
    river_flow.main()
    printed = capsys.readouterr().out
    assert "The 'cpu' backend would run" in printed
    assert float(re.search(r"held-out days: (.*)", printed)[1]) > 0.9
    assert (tmp_path / "river_flow.png").read_bytes().startswith(b"\x89PNG")


def test_the_river_example_says_what_is_wrong_with_a_record(tmp_path, monkeypatch, capsys):
    for text, options, message in [
        (made_up_river(1094), ["--area", "1"], "needs 1095 days"),
        (made_up_river(1095) + "\n1,nan,1", ["--area", "1"], "without gaps"),
        (made_up_river(1095) + "\n1,1", ["--area", "1"], "could not convert"),
        ("a,b\n1,2", ["--area", "1"], "needs the columns"),
        ("", [], "go together"),
        ("", ["--area", "0"], "must be positive"),
    ]:
        (tmp_path / "river.csv").write_text(text, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["river_flow", str(tmp_path / "river.csv"), *options])
        with pytest.raises(SystemExit):
            river_flow.read_arguments()
        assert message in capsys.readouterr().err


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = 0
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        names = {}
        for code in re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL):
            exec(compile(code, page.name, "exec"), names)
            blocks += 1
    assert blocks > 5
