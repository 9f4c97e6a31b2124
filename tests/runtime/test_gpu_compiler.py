"""Against XLA's GPU compiler. Without the `gpu` extra they are skipped, unless NEED_GPU_COMPILER
is set."""

import dataclasses
import os
import re
import runpy

import jax
import jax.numpy as jnp
import pytest

import torusplan as tp
from support import HAS_GPU_COMPILER, following, script_from_docs, slow_mesh
from torusplan.cli import load_model
from torusplan.models import _fused
from torusplan.models._attention import attend
from torusplan.planner.hardware import compiler_options
from torusplan.planner.hardware.chips import CHIP_OF_DEVICE_KIND, CHIPS
from torusplan.planner.hardware.compiler import heap_share

pytestmark = pytest.mark.skipif(
    not (HAS_GPU_COMPILER or os.environ.get("NEED_GPU_COMPILER")), reason="needs the gpu extra"
)


@pytest.mark.parametrize("chip", [name for name, chip in CHIPS.items() if chip.is_gpu])
def test_every_gpu_preset_compiles(chip):
    x = jax.ShapeDtypeStruct((8192, 8192), "bfloat16")
    plan = tp.plan_sharding(lambda x: (x @ x.T).sum(), x, mesh=f"{chip}:2x4")
    devices = tp.compile_only_devices(plan.mesh.machine)
    assert [CHIP_OF_DEVICE_KIND[device.device_kind].name for device in devices] == [chip] * 8
    assert plan.audit(devices).compiled_elements


def test_the_compiler_is_told_the_memory():
    """Short of memory it computes a product again, unless the plan has fixed the order."""

    def function(x):
        kept = x @ x.T
        return jnp.tanh(jnp.tanh(kept @ kept) @ x @ x.T @ jnp.ones_like(kept)).sum() * kept[0]

    x = jax.ShapeDtypeStruct((16384, 128), "float32")

    def peak_bytes(overlap, memory_bytes):
        plan = tp.plan_sharding(function, x, mesh="h100-1", overlap=overlap)
        devices = tp.compile_only_devices("h100-1", memory_bytes=memory_bytes)
        return plan.audit(devices).compiled_peak_bytes

    assert peak_bytes(False, "1GiB") < peak_bytes(False, None)
    assert peak_bytes(True, "1GiB") == peak_bytes(True, None)


def with_collectives(plan, collectives):
    return tp.Plan(plan._source, dataclasses.replace(plan._planned, collectives=collectives), "")


def test_merged_duplicates_are_no_difference_but_a_wrong_plan_is():
    """Two values are gathered, which the compiler proves equal."""

    def function(x, y):
        return jnp.sin(x)[::-1], jnp.sort(jnp.sin(x * 1), 0), y.sum()

    x = jax.ShapeDtypeStruct((64, 1), "float32")
    pins = {"x": jax.P(("a", "b")), "y": jax.P("a")}
    mesh = slow_mesh(2, 4, flops=1)
    plan = tp.plan_sharding(function, x, x, mesh=mesh, pins=pins, overlap=False)
    devices = tp.compile_only_devices("h100-8")
    assert "merged with duplicates" in str(plan.audit(devices))
    planned = plan._planned.collectives
    for wrong in ([*planned, planned[0]], planned[:-1]):
        assert not with_collectives(plan, wrong).audit(devices, check=False)


@pytest.mark.parametrize(
    ("model", "machine", "settings"),
    [
        ("llama3-70b", "h100-64", {"batch": 64}),
        ("mixtral-8x7b", "b200-16", {"batch": 16}),
        ("llama3-70b", "a100-8", {"batch": 64, "mode": "decode"}),
    ],
)
def test_a_real_model_at_full_depth_compiles_as_planned(model, machine, settings):
    step, args, options = load_model(model, **settings)
    plan = tp.plan_sharding(step, *args, mesh=machine, **options)
    outcome = plan.audit(tp.compile_only_devices(machine))
    assert outcome.compiled_elements
    assert not outcome.unchecked


@pytest.mark.parametrize(
    ("machine", "width", "variant", "queries"),
    [("h100-4", 128, "ring", 3072), ("a100-4", 256, "mirror", 3072), ("b200-4", 64, "", 6144)],
)
def test_fused_attention_compiles_to_kernels_with_its_queries_split(
    machine, width, variant, queries
):
    def loss(q, k, v):
        return (_fused.attend(q, k, v).astype("float32") ** 2).sum()

    q, k = (jax.ShapeDtypeStruct((1, 24576, *x, width), "bfloat16") for x in ((1, 3), (1,)))
    mesh = tp.DeviceMesh((4,), machine=machine)
    plan = tp.plan_sharding(jax.grad(loss, (0, 1, 2)), q, k, k, mesh=mesh)
    plan, devices = following(plan, variant, s=(0,)), tp.compile_only_devices(machine)
    text, shard = plan.lower(devices).compile().as_text(), rf"bf16\[1,{queries},3,{width}\]"
    calls = re.findall(rf'xla.gpu.triton.*{shard}.* name = "causal_(\w+)"', text)
    assert set(calls) == {"dkv", "dq", "forward"} and (variant or len(calls) == 3)
    assert plan.audit(devices)


def test_the_manuals_script_compiles(tmp_path, capsys):
    runpy.run_path(str(script_from_docs("validation.md", "for_gpu.py", tmp_path)))
    assert "are the planned ones" in capsys.readouterr().out


def compiled_sizes(plan):
    lowered = plan.lower(tp.compile_only_devices(plan.mesh.machine))
    return lowered.compile({"xla_gpu_enable_triton_gemm": False}).memory_analysis()


def test_gathering_a_scans_rows_does_not_copy_the_stack():
    def layers(stack, x):
        return jax.lax.scan(lambda x, w: (x @ w.astype(x.dtype), None), x, stack)[0]

    stack = jax.ShapeDtypeStruct((64, 4096, 4096), "float32")
    x = jax.ShapeDtypeStruct((2**17, 4096), "bfloat16")
    mesh = tp.DeviceMesh((8,), ("gpu",), "h100-8")
    pins = {"stack": jax.P(None, None, "gpu"), "x": jax.P("gpu")}
    plan = tp.plan_sharding(layers, stack, x, mesh=mesh, pins=pins, donate_argnums=1)
    assert set(plan.collectives.kind) == {"all_gather"}
    assert compiled_sizes(plan).temp_size_in_bytes < 2**29  # A device's part of the stack.


def test_the_gradient_of_attention_takes_the_memory_that_was_predicted():
    def loss(q, k, v):
        return (attend(q, k, v, None, None).astype("float32") ** 2).sum()

    q = jax.ShapeDtypeStruct((1, 2048, 8, 4, 128), "bfloat16")
    k = jax.ShapeDtypeStruct((1, 2048, 8, 128), "bfloat16")
    plan = tp.plan_sharding(jax.grad(loss, (0, 1, 2)), q, k, k, mesh="h100-1")
    sizes = compiled_sizes(plan)
    peak_bytes = (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    )
    # So few buffers leave none of the gaps in the heap that the prediction allows for.
    assert 1 <= plan.cost.peak_bytes / peak_bytes <= heap_share(plan.mesh.machine)


def test_offloaded_values_and_state_are_in_host_memory_and_are_copied_both_ways():
    step, args, options = load_model("llama3-8b", batch=8, length=8192, microbatches=1)
    mesh = tp.DeviceMesh((8,), ("gpu",), "h100-8")
    plan = tp.plan_sharding(step, *args, mesh=mesh, memory_limit="14GiB", **options)
    leaves = sum(x.tensor.on_host for x in plan._planned.graph.arguments.values())
    assert leaves
    devices = tp.compile_only_devices("h100-8", memory_bytes=plan.memory_limit)
    compiled = plan.lower(devices).compile({"xla_gpu_enable_triton_gemm": False})
    sizes = compiled.memory_analysis()
    on_host = sizes.host_argument_size_in_bytes + sizes.host_temp_size_in_bytes
    assert on_host == pytest.approx(plan.cost.host_bytes, rel=0.1)
    assert sizes.argument_size_in_bytes + sizes.temp_size_in_bytes <= plan.memory_limit
    copies = re.findall(r"= \((\S+), (\S+), u32\[\]\) copy-start", compiled.as_text())
    assert sum("S(5)" in source for _, source in copies) >= leaves
    assert sum("S(5)" in target for target, _ in copies) >= leaves


def test_a_lowered_plan_keeps_its_options_beside_the_callers(monkeypatch, tmp_path):
    own = {"xla_gpu_of_old": True, "xla_dump_to": str(tmp_path)}
    monkeypatch.setitem(compiler_options._FOR_OVERLAP, "gpu-h100", own)
    plan = tp.plan_sharding(jnp.sin, jax.ShapeDtypeStruct((64, 64), "float32"), mesh="h100-2")
    with pytest.warns(UserWarning, match="GPU compiler .* refuses the option xla_gpu_of_old"):
        lowered = plan.lower(tp.compile_only_devices("h100-2"))
    lowered.compile({"xla_gpu_autotune_level": 0})
    used = next(tmp_path.glob("*jit_sharded*debug_options")).read_text()
    assert "xla_gpu_enable_latency_hiding_scheduler: true" in used
    assert "xla_gpu_autotune_level: 0" in used


def test_the_audit_finds_a_scans_gathers_beside_its_products():
    def layers(stack, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]

    stack = jax.ShapeDtypeStruct((32, 4096, 4096), "bfloat16")
    x = jax.ShapeDtypeStruct((2**17, 4096), "bfloat16")
    mesh, pins = tp.DeviceMesh((8,), ("gpu",), "h100-8"), {"stack": jax.P(None, "gpu")}
    pins |= {"x": jax.P("gpu"), "out": jax.P("gpu")}
    devices = tp.compile_only_devices("h100-8")
    ahead, serial = (
        tp.plan_sharding(layers, stack, x, mesh=mesh, pins=pins, overlap=overlap).audit(devices)
        for overlap in (True, False)
    )
    assert ahead.overlap.kept_share > 0.9
    assert serial.overlap.kept_share is None
    assert serial.overlap.hidden_seconds < 0.1 * ahead.overlap.hidden_seconds


@pytest.mark.parametrize(
    ("schedule", "limit"), [("1f1b", None), ("circular", None), ("gpipe", "13GiB")]
)
def test_a_pipeline_compiles_to_its_collectives_and_its_memory(schedule, limit):
    """Under the limit, activations wait in host memory."""
    step, args, options = load_model("llama3-8b", batch=32, length=4096, checkpoint=False)
    mesh = tp.DeviceMesh((4, 8), ("node", "gpu"), "h100-32")
    options |= {"pipeline": tp.Pipeline(4, "node", 8, None, schedule), "memory_limit": limit}
    plan = tp.plan_sharding(step, *args, mesh=mesh, **options)
    audit = plan.audit(tp.compile_only_devices(mesh.machine))
    assert bool(plan.cost.host_bytes) == bool(limit)
    assert audit.compiled_peak_bytes == pytest.approx(plan.cost.peak_bytes, rel=0.2)
