"""`torusplan size`, on a product whose weight of 4 MiB must be split to fit."""

import json
import multiprocessing
import os
import shlex
import time
from pathlib import Path

import pytest

import torusplan as tp
from torusplan import cli
from torusplan.commands import typed
from torusplan.commands.workers import parallel_map

OWN = """\
import jax
def make(batch=8, tokens=True):
    x, w = (jax.ShapeDtypeStruct((rows, 1024), "float32") for rows in (batch, 1024))
    return (lambda x, w: x @ w), (x, w), {"tokens": batch} if tokens else {}
def no_tokens(): return make(tokens=False)
"""
SIZE = "size product.py:make --no-offload"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("product.py").write_text(OWN)

    def run(line):
        try:
            code = cli.main(shlex.split(line))
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


def test_rows_start_at_the_smallest_slice_that_fits_and_are_its_own_plans(run):
    flags = "--chip 7x --memory 1.5MiB --max-chips 7 --tokens 3.6B --json t.json --plot t.svg"
    code, out, err = run(f"{SIZE} {flags}")
    assert code == 0, err
    data = json.loads(Path("t.json").read_text())
    too_small, row = data["machines"]
    assert (too_small["chips"], too_small["fits"], too_small["estimated"]) == (1, False, True)
    assert 2 * 2**20 <= too_small["peak_bytes"] < 2.1 * 2**20  # A chip is two devices.
    assert (row["chips"], row["devices"], data["smallest"]) == (4, 8, "tpu-7x:2x2x1")
    step, args, options = cli.load_model("product.py:make", offload=False)
    plan = tp.plan_sharding(step, *args, mesh=row["machine"], memory_limit="1.5MiB", **options)
    assert row["step_seconds"] == (seconds := plan.cost.step_seconds)
    assert row["tokens_per_second_per_chip"] == pytest.approx(8 / seconds / 4)
    assert row["job_seconds"] == pytest.approx(3.6e9 / 8 * seconds)
    assert row["chip_hours"] == pytest.approx(1e6 / 8 * seconds * 4)
    assert "Smallest slice found to fit: tpu-7x:2x2x1 (4 chips)" in out
    for text in ("Chip-hours for 3,600,000,000 tokens", f"{row['chip_hours']:.3g}", "no fit"):
        assert f"<!-- {text} -->" in Path("t.svg").read_text()


def test_processes_give_the_same_table(run):
    alone, together = (run(f"{SIZE} --chip h100 --max-chips 2 --jobs {n}") for n in (1, 2))
    assert alone[:2] == together[:2] and "gpu-h100:2 " in alone[1]
    assert not multiprocessing.active_children()


def test_processes_end_with_their_command_and_a_death_is_explained():
    with pytest.raises(KeyboardInterrupt), parallel_map(2, "time") as map_:
        map_(time.sleep, [3600] * 3)
        raise KeyboardInterrupt
    with pytest.raises(tp.PlanError, match="--jobs 1"), parallel_map(2, "os") as map_:
        list(map_(os._exit, [1]))
    assert not multiprocessing.active_children()


def test_it_looks_past_one_slice_only_as_far_as_it_must(run, monkeypatch):
    monkeypatch.setattr("torusplan.commands.sizes._USUAL_MOST_CHIPS", 1)
    _, out, _ = run(f"{SIZE} --chip h100 --memory 3MiB --json -")
    assert [x["chips"] for x in json.loads(out)["machines"]] == [1, 2, 4, 8]


def test_chips_beyond_the_slice_that_can_be_rented_are_several_of_them(run):
    _, out, _ = run(f"{SIZE} --chip v5e --slice-chips 4 --max-chips 8 --json -")
    names = [x["machine"] for x in json.loads(out)["machines"]]
    assert names == ["tpu-v5e:1x1", "tpu-v5e:2x2", "2 x tpu-v5e:2x2"]


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (f"{SIZE} --chip v5e --memory 100KiB --max-chips 8", 3, "any slice of up to 8 chips"),
        (f"{SIZE} --chip v6e-64", 2, "write tpu-v6e"),
        (f"{SIZE} --chip v66e", 2, "Did you mean 'tpu-v6e'"),
        (f"{SIZE} --chip v6e --min-chips 9 --max-chips 15", 2, "are 1, 4, 8, 16 and so on"),
        (f"{SIZE} --chip v6e --max-chips 1M", 2, "at most 65,536 chips"),
        (f"{SIZE} --chip v6e --slice-chips 512", 2, "use one of 1, 4, 8, 16, 32, 64, 128, 256."),
        (f"{SIZE} --chip v6e --plot a.html", 2, "--plot"),
        (f"{SIZE} --chip v6e --tokens 1,5T", 2, "like 300B"),
        (f"{SIZE} --chip v6e --tokens 0.5", 2, "whole number of tokens"),
        ("size product.py:no_tokens --chip v6e --tokens 15 T", 2, "tokens=N"),
    ],
)
def test_refusals(run, line, code, words):
    found, _, err = run(line)
    assert found == code and words in err


@pytest.mark.parametrize("text", ["1.5T", "1500b", "1.5e12", "1,500,000M", " 1_500_000_000_000"])
def test_tokens_are_decimal(text):
    assert typed.tokens(text) == 15 * 10**11
