"""What each process of `test_processes.py` runs: `process_jobs.py JOB RANK PORT FOLDER`."""

import itertools
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import torusplan as tp
from torusplan import collectives
from torusplan.planner.ir.stages import SCHEDULES

JOB, RANK, PORT, FOLDER = sys.argv[1], int(sys.argv[2]), sys.argv[3], Path(sys.argv[4])
PATIENT_SECONDS = 120

RANDOM = np.random.default_rng(0)
W, X = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((8, 12), (16, 8)))
MESH = tp.DeviceMesh((2, 2), ("data", "model"), tp.Machine((2, 2), flops=1e5))


def step(w, x, key):
    def loss_of(w):
        rows = jnp.arange(len(x))[:, None]  # So that the order of the rows matters.
        return jnp.mean(jnp.tanh(x @ w + jax.random.uniform(key)) ** 2 * rows)

    loss, gradient = jax.value_and_grad(loss_of)(w)
    return w - 0.1 * gradient, loss


def connect(timeout_seconds=PATIENT_SECONDS):
    return tp.Communicator.connect(f"127.0.0.1:{PORT}", 2, RANK, timeout_seconds=timeout_seconds)


def passed(name):
    (FOLDER / f"{name}.{RANK}").touch()


def check_barrier(comm):
    if RANK == 1:
        while not (FOLDER / "waiting").exists():
            time.sleep(0.01)
        time.sleep(0.5)
    (FOLDER / ("late" if RANK else "waiting")).touch()
    comm.barrier()
    assert (FOLDER / "late").exists()


def check_collectives(comm):
    xs = [np.array([[1, 2], [3, 4]]) + 2**40 * rank + rank for rank in (0, 1)]
    x, same = xs[RANK], np.testing.assert_array_equal
    same(collectives.all_reduce(x, comm=comm), xs[0] + xs[1])
    same(collectives.ring_all_reduce(x, "min", comm=comm), xs[0])
    same(collectives.reduce_scatter(x, "prod", comm=comm), (xs[0] * xs[1])[[RANK]])
    same(collectives.all_gather(x[: RANK + 1], comm=comm), [xs[0][0], *xs[1]])
    same(collectives.broadcast(x, root=1, comm=comm), xs[1])
    same(collectives.all_to_all(x, comm=comm), [xs[0][RANK], xs[1][RANK]])
    same(collectives.permute(jnp.full(2, RANK, jnp.bfloat16), comm=comm), [1 - RANK] * 2)
    with pytest.raises(tp.PlanError, match=r"\(1, 2\) and replica 1 has \(2, 2\)"):
        collectives.all_reduce(x[: RANK + 1], comm=comm)
    with pytest.raises(tp.PlanError, match=r"process 0: all_reduce.*process 1: a barrier"):
        comm.barrier() if RANK else collectives.all_reduce(x, comm=comm)


def check_training(comm):
    key = jax.random.key(1)
    plan = tp.plan_sharding(step, W, X, key, mesh=MESH, donate_argnums=0, comm=comm)
    assert hasattr(plan._planned, "space") == (RANK == 0)  # Only one has searched.
    assert len(plan.collectives)
    w, want = W, W
    for scale in (1, 2):
        own_rows = np.split(X * scale, 2)[RANK]
        w, loss = plan(w, comm.global_batch(own_rows), key)
        want, wanted_loss = step(want, X * scale, key)
        np.testing.assert_allclose(loss, wanted_loss, rtol=1e-5)
    for shard in w.addressable_shards:
        np.testing.assert_allclose(shard.data, want[shard.index], rtol=1e-4, atol=1e-6)

    batch = comm.global_batch(own_rows)
    assert plan.verify(w, batch, key)
    assert plan.audit().ok
    assert plan.profile(w, batch, key, steps=2).transfers["out/1"].bytes == 4
    assert not w.is_deleted()
    with pytest.raises(tp.PlanError, match="different values for x"):
        plan(W, X + RANK, key)
    with pytest.raises(tp.PlanError, match="global_batch"):
        plan(W, own_rows, key)


def check_mismatches(comm):
    plan = tp.plan_sharding(jnp.sin, X, mesh=MESH, pins={"x": P(MESH.names[RANK])})
    with pytest.raises(tp.PlanError, match="disagree at a plan's first call, on the fingerprint"):
        plan(X)
    with pytest.raises(tp.PlanError, match="disagree at plan_sharding, on the program"):
        tp.plan_sharding(jnp.sin, X[: 8 + RANK], mesh=MESH, comm=comm)
    with pytest.raises(tp.InfeasibleError, match="no plan fits"):
        tp.plan_sharding(jnp.sin, X, mesh=MESH, memory_limit=8, comm=comm)


def check_cache(comm):
    comm.barrier()
    plan = tp.plan_sharding(jnp.matmul, X, W, mesh=MESH, cache_dir=FOLDER / "cache")
    assert plan.verify(X, W)
    assert len(list((FOLDER / "cache").iterdir())) == 1


def together():
    comm = connect()
    assert comm == tp.Communicator.world() == tp.Communicator(RANK, 2)
    for check in (check_barrier, check_collectives, check_training, check_mismatches, check_cache):
        check(comm)
        passed(check.__name__)


def pipelines():
    """The stages lie across the processes: one in each, or two."""
    sys.path.append(str(Path(__file__).parents[2]))
    from stacked_programs import program

    comm, random = connect(), np.random.default_rng(0)
    for schedule, shape in itertools.product(SCHEDULES, ((2, 2), (4, 1))):
        count, layers = int(random.choice([2, 3, 4, 6])), int(random.integers(8, 11))
        step, arrays = program("everything", layers)
        mesh = tp.DeviceMesh(shape, ("stage", "other"), tp.Machine(shape, flops=1e5))
        wanted = tp.Pipeline(axis="stage", microbatches=count, schedule=schedule)
        plan = tp.plan_sharding(step, *arrays, mesh=mesh, pipeline=wanted, comm=comm)
        assert (plan.pipeline.stages, plan.pipeline.schedule) == (shape[0], schedule)
        assert plan.verify(*arrays)
        passed(f"{schedule}_{shape[0]}")


def dies():
    comm = connect()
    if RANK == 1:
        # Gloo can miss a death between two collectives, which leaves only the timeout of `stalls`.
        while not (FOLDER / "waiting").exists():
            time.sleep(0.01)
        time.sleep(1)
        os._exit(3)
    (FOLDER / "waiting").touch()
    comm.barrier()


def stalls():
    comm = connect()
    if RANK == 1:
        time.sleep(PATIENT_SECONDS)
    comm.barrier(timeout_seconds=0.5)


def alone():
    connect(timeout_seconds=1)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    globals()[JOB]()
