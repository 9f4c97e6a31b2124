"""Choosing the mesh and the slice, and pricing hand-written layouts beside the plan."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import torusplan as tp
from support import distinct
from torusplan.models import mlp
from torusplan.planner.hardware.mesh import placed_mesh
from torusplan.planner.hardware.network import Network
from torusplan.planner.hardware.placement import Span
from torusplan.planner.search.mesh_search import covers

CONFIG = mlp.Config(4096, (2048, 8192, 2048))
ARGUMENTS = (mlp.train_step(CONFIG), *mlp.shapes(CONFIG))


@functools.cache
def searched():
    return tp.plan_sharding(*ARGUMENTS, mesh="tpu-v5e:2x4", donate_argnums=0, overlap=False)


def test_a_ring_is_split_when_no_dimension_takes_it_whole():
    a, b = distinct(2, 4, 3), distinct(2, 3, 3)
    plan = tp.plan_sharding(jnp.matmul, a, b, mesh=tp.Machine((8,), flops=1e3))
    assert plan.cost.flops == 2 * a.size * 3 / 8
    assert plan.verify(a, b).ok
    assert plan.audit().ok
    physical = plan.alternatives[plan.alternatives["shape"] == (8,)]
    assert physical.step_seconds.item() > 7 * plan.cost.step_seconds


def test_alternatives_are_ranked_and_can_be_planned_again(tmp_path):
    plan = searched()
    table = plan.alternatives
    assert len(table) > 1
    assert table.step_seconds.round(9).is_monotonic_increasing
    assert (table.mesh[0], table.step_seconds[0]) == (plan.mesh, plan.cost.step_seconds)
    last = table.iloc[-1]
    again = tp.plan_sharding(*ARGUMENTS, mesh=last.mesh, donate_argnums=0, overlap=False)
    assert again.cost.step_seconds == last.step_seconds
    assert "Meshes solved" in plan.report()
    plan.save(tmp_path / "plan.json")
    loaded = tp.load_plan(tmp_path / "plan.json", ARGUMENTS[0])
    assert loaded.alternatives.equals(table)
    assert loaded.baselines().equals(plan.baselines())


def test_a_plan_at_the_compute_bound_ends_the_search():
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    plan = tp.plan_sharding(jnp.tanh, x, mesh="tpu-v5e:4x4")
    assert len(plan.alternatives) == 1
    assert plan.mesh.shape == (4, 4)


def test_a_mesh_covers_its_own_unions_but_no_faster_placement():
    machine = tp.Machine((4, 4, 4))
    whole, merged = (Network(tp.DeviceMesh(x, machine=machine)) for x in ((4, 4, 4), (16, 4)))
    assert covers(whole, merged)
    assert not covers(merged, whole)
    assert not covers(whole, Network(tp.DeviceMesh((8, 8), machine=machine)))
    ring = tp.Machine((16,))
    near, far = (
        Network(placed_mesh(ring, ((Span(0, 8, big),), (Span(0, 2, small),)), ("a", "b")))
        for big, small in ((1, 8), (2, 1))
    )
    assert not covers(near, far)
    assert not covers(far, near)


def test_a_program_with_its_own_shardings_keeps_the_machines_shape():
    theirs = jax.NamedSharding(tp.DeviceMesh((2, 4), ("a", "b")).abstract_mesh, P("b"))
    plan = tp.plan_sharding(
        lambda x: jax.lax.with_sharding_constraint(x @ x, theirs), distinct(8, 8), mesh="v5e-8"
    )
    assert plan.out_specs == P("y", None)
    assert "shardings of its own" in " ".join(plan.solver.restrictions)


def test_the_search_goes_on_when_the_machines_own_shape_does_not_fit():
    x = jax.ShapeDtypeStruct((2, 4, 3**9), jnp.float32)
    plan = tp.plan_sharding(jnp.tanh, x, mesh="ring:8", memory_limit=8 * 3**9)
    assert plan.alternatives.step_seconds.isna().any()
    with pytest.raises(tp.InfeasibleError) as caught:
        tp.plan_sharding(jnp.tanh, x, mesh="ring:8", memory_limit=100)
    assert caught.value.least_bytes == plan.cost.peak_bytes


def test_baselines_are_the_textbook_schemes():
    mesh = tp.DeviceMesh((2, 4), ("data", "model"), "tpu-v5e:2x4")
    plan = tp.plan_sharding(*ARGUMENTS, mesh=mesh, donate_argnums=0, overlap=False)
    specs = {"state": P(), "batch": P(("data", "model"))}
    table = plan.baselines(specs).set_index("scheme")
    mixed = table.index[3]
    assert mixed.startswith("FSDP + tensor parallel over")
    assert table.step_seconds.idxmin() == "this plan"
    weight_bytes = sum(4 * leaf.size for leaf in jax.tree.leaves(ARGUMENTS[1]))
    all_reduce = mesh.collective_seconds("all_reduce", weight_bytes, ("data", "model"))
    for scheme in ("data parallel", "FSDP"):
        assert table.communication_seconds[scheme] == pytest.approx(all_reduce, rel=0.05)
    assert table.peak_bytes["FSDP"] < table.peak_bytes["data parallel"]
    pinned = tp.plan_sharding(*ARGUMENTS, mesh=mesh, donate_argnums=0, overlap=False, pins=specs)
    assert table.step_seconds["your specs"] == pytest.approx(pinned.cost.step_seconds)
    with pytest.raises(tp.PlanError, match="give it to plan_sharding as a pin"):
        pinned.baselines({"batch": P()})


def test_slices_are_ranked_and_one_that_cannot_fit_is_listed():
    x = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)
    options = {"chip": "v5p", "chips": 256, "time_limit": 1e-3}
    table = tp.rank_slices(jnp.sum, x, **options)
    assert set(table.machine) == {"tpu-v5p:4x8x8", "tpu-v5p:4x4x16"}
    assert list(table.step_seconds) == sorted(plan.cost.step_seconds for plan in table.plan)
    assert not tp.rank_slices(jnp.sum, x, memory_limit=1, **options).fits.any()
    with pytest.raises(tp.PlanError, match="takes no mesh"):
        tp.rank_slices(jnp.sum, x, mesh="v5p-8", **options)


def test_one_slice_is_ranked_against_several_of_as_many_chips():
    x = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)
    options = {"chip": "v5e", "chips": 16, "time_limit": 1e-3}
    table = tp.rank_slices(jnp.sum, x, slices=[4, 1, 4], **options)
    assert list(table.machine) == ["tpu-v5e:4x4", "4 x tpu-v5e:2x2"]
    assert [plan.mesh.num_devices for plan in table.plan] == [16, 16]
    assert list(table.pipeline) == [None, None]
    assert list(tp.rank_slices(jnp.sum, x, slices=2, **options).machine) == ["2 x tpu-v5e:2x4"]


@pytest.mark.parametrize(
    ("chip", "chips", "slices", "message"),
    [
        ("v5p", 256, (1, 3), "3 slices, .* evenly: use slices=1, 2, 4, .* chips=192 or 384"),
        ("v5p", 192, 2, "no slice has 96: use slices=1, 3, 6, .* or else chips=128 or 256"),
        ("v5p", 6, 2, "no slice has 3: use chips=8$"),
        ("h100", 32, 1, "cannot be 1 node, since no node has 32: use slices=4, "),
        ("v5p", 256, 0, "at least 1, got 0"),
        ("v5p", 256, (), "slices is empty"),
        ("v5p", 256, "1,4", "must be an integer, got '1,4'"),
        ("v5p", 256, [2.0], "must be an integer, got 2.0"),
    ],
)
def test_slices_that_cannot_be_made_are_refused_before_planning(chip, chips, slices, message):
    with pytest.raises(tp.PlanError, match=message):
        tp.rank_slices(lambda: pytest.fail("traced"), chip=chip, chips=chips, slices=slices)


def test_the_batch_is_told_from_weights_and_keys_wherever_it_stands():
    def forward(x, w, key):
        return jax.random.bernoulli(key, 0.5, (1024, 64)) * (x @ w)

    args = distinct(1024, 32), distinct(32, 64), jax.random.PRNGKey(0)
    mesh = tp.DeviceMesh((4,), ("x",), tp.Machine((4,), flops=1e6))
    table = tp.plan_sharding(forward, *args, mesh=mesh).baselines().set_index("scheme")
    assert table.communication_seconds["data parallel"] == 0
    pinned = tp.plan_sharding(forward, *args, mesh=mesh, pins={"w": P("x")})
    assert "nearest to data parallel" in set(pinned.baselines().scheme)


def test_a_short_time_limit_leaves_the_third_axis_untried():
    plan = tp.plan_sharding(*ARGUMENTS, mesh="2 x tpu-v5p:4x4x4", time_limit=1e-3)
    assert plan.solver.timed_out
    assert list(plan.alternatives["shape"]) == [(2, 4, 16)]
    assert "the axes slice and x are used together" in plan.solver.restrictions


def test_a_third_axis_is_tried_where_two_leave_devices_idle():
    plan = tp.plan_sharding(jnp.exp, distinct(2, 2, 2), mesh=tp.Machine((2, 4), flops=1e3))
    assert plan.mesh.shape == (2, 2, 2)
    assert plan.cost.flops == 1
