"""Two real processes on loopback, of two devices each. `process_jobs.py` has what they run."""

import contextlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import script_from_docs

JOBS = Path(__file__).with_name("process_jobs.py")
CHECKS = ["barrier", "collectives", "training", "mismatches", "cache"]
# Less than any of JAX's own limits, which would also end a process.
SECONDS_TO_FAIL = 90
TWO_DEVICES = 'import jax\njax.config.update("jax_num_cpu_devices", 2)\n'
NOTHING_MOVES = """
assert [[x.process_index for x in row] for row in batch.sharding.mesh.devices] == [[0, 0], [1, 1]]
assert all(np.array_equal(shard.data, rows) for shard in batch.addressable_shards)
assert not {"w", "batch"} & set(plan.profile(w, batch, steps=1).transfers)
assert "batch" in plan.profile(w, comm.global_batch(rows), steps=1).transfers
"""


@contextlib.contextmanager
def running(job, folder, ranks=(0, 1)):
    """`job` names one of `JOBS`, or is a script that takes HOST:PORT SIZE RANK."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = []
    try:
        for rank in ranks:
            with (folder / f"log.{rank}").open("w") as log:
                named = [JOBS, job, str(rank), str(port), folder]
                script = [job, f"127.0.0.1:{port}", "2", str(rank)]
                command = [sys.executable, *(named if isinstance(job, str) else script)]
                processes.append(subprocess.Popen(command, stdout=log, stderr=log))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def logs(folder):
    return "\n".join(log.read_text() for log in sorted(folder.glob("log.*")))


def test_two_processes_plan_train_and_communicate(tmp_path):
    with running("together", tmp_path) as processes:
        assert [process.wait(300) for process in processes] == [0, 0], logs(tmp_path)
    done = {file.name for file in tmp_path.glob("check_*")}
    assert done == {f"check_{name}.{rank}" for name in CHECKS for rank in (0, 1)}


@pytest.mark.slow
def test_every_schedule_equals_one_device_across_two_processes(tmp_path):
    with running("pipelines", tmp_path) as processes:
        assert [process.wait(300) for process in processes] == [0, 0], logs(tmp_path)
    assert len(list(tmp_path.glob("*_[24].[01]"))) == 12


def test_the_manuals_script_trains_and_moves_no_argument(tmp_path):
    script = script_from_docs("multi-host.md", "train.py", tmp_path)
    script.write_text(TWO_DEVICES + script.read_text() + NOTHING_MOVES)
    with running(script, tmp_path) as processes:
        assert [process.wait(300) for process in processes] == [0, 0], logs(tmp_path)
    losses = list(map(float, re.findall(r"loss ([\d.]+)", logs(tmp_path))))
    assert losses[:3] == losses[3:]
    assert losses[2] < losses[0]


@pytest.mark.parametrize(
    ("job", "ranks", "message"),
    [
        ("dies", (0, 1), "lost another process while process 0 waited for the others at a barrier"),
        ("stalls", (0, 1), "gave up after 0.5 s while process 0 waited"),
        ("alone", (0,), "gave up after 1 s while process 0 of 2 waited for the others to join"),
    ],
)
@pytest.mark.slow
def test_a_missing_process_ends_the_other_with_a_message(tmp_path, job, ranks, message):
    with running(job, tmp_path, ranks) as processes:
        assert processes[0].wait(SECONDS_TO_FAIL) == 1, logs(tmp_path)
    assert message in (tmp_path / "log.0").read_text()
