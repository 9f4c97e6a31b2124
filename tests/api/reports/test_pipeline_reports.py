"""All that reads a plan, for plans that are pipelined and for those that took no pipeline."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure

import torusplan as tp
from support import slow_mesh
from torusplan import plots
from torusplan.planner.formats import envelope
from torusplan.reports.lanes import Lanes
from torusplan.reports.report import Report
from torusplan.reports.report_file import read_summary

ROWS, WIDTH = 32, 16
MESH = slow_mesh(2, 2)
PIPELINES = {
    "gpipe": tp.Pipeline(2, "a", 4, 1, "gpipe"),
    "1f1b": tp.Pipeline(2, "a", 8, 1, "1f1b"),
    "circular": tp.Pipeline(2, "a", 4, 2, "circular"),
}


def program(layers=4, unrolled=False, hold=lambda x: x, square=jnp.square):
    def layer(x, w):
        return hold(jnp.sin(checkpoint_name(x @ w, "product"))), None

    def loss(params, x):
        x = hold(jnp.tanh(x @ params["first"]))
        if unrolled:
            x = functools.reduce(lambda x, w: layer(x, w)[0], params["layers"], x)
        else:
            x = jax.lax.scan(layer, x, params["layers"])[0]
        return square(hold(x)).mean()

    def step(params, x):
        gradients = tp.microbatched(jax.grad(loss), 1)(params, x)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradients)

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, "float32")

    stack = [array(WIDTH, WIDTH)] * layers if unrolled else array(layers, WIDTH, WIDTH)
    return step, {"first": array(WIDTH, WIDTH), "layers": stack}, array(ROWS, WIDTH)


@functools.cache
def planned(name, layers=4, unrolled=False, **options):
    step = program(layers, unrolled)
    return tp.plan_sharding(*step, mesh=MESH, pipeline=PIPELINES.get(name, name), **options)


def words(page):
    return " ".join(page.split())


def activations(plan, treatment):
    rows = plan.report().summary.keeping.activations
    return [x for x in rows if x.treatment == treatment and x.layers]


@pytest.mark.parametrize(
    ("name", "bubble", "kept"),
    [("gpipe", 1 / 5, "all 4"), ("1f1b", 1 / 9, "3 of the 8"), ("circular", 1 / 9, "all 4")],
)
def test_the_report_gives_the_bubble_and_what_a_stage_keeps(name, bubble, kept):
    plan = planned(name)
    report, text = plan.report(), words(plan.report())
    staged = json.loads(report.to_json())["pipelining"]["chosen"]
    assert staged["idle_share"] == pytest.approx(bubble)
    assert staged["bubble_seconds"] == plan.cost.bubble_seconds > 0
    permutes = plan.collectives.query("kind == 'permute' and tensor.str.startswith('inside')")
    assert staged["permute_seconds"] == pytest.approx(permutes.seconds.sum()) and len(permutes)
    for part in (f"Pipeline: {plan.pipeline}", "Pipeline bubble", "belongs to no stage", kept):
        assert part in text and part in report.to_html()
    assert ("exchanged over a once a step" in text) == (name == "circular")
    assert "because pipeline= asks for it" in text and "padding layer" not in text
    assert "No baseline is pipelined" in text and "the search missed it" not in text


@pytest.mark.parametrize("name", PIPELINES)
def test_what_the_layers_keep_fills_every_slot(name):
    plan = planned(name)
    table, rows = plan._planned.graph.staging.timetable, activations(plan, "kept")
    assert {x.layers for x in rows} == {(0, 3)}
    (inputs,) = (x for x in rows if x.what == "the layer's input")
    whole = table.slots * table.chunk * ROWS // table.microbatches * WIDTH * 4
    assert inputs.bytes_per_device in (whole, whole // 2)
    every = plan.report().summary.keeping.activations
    assert "broadcast_in_dim" not in {x.what for x in every}  # The zeros of the loops' sums.
    assert any(x.layers is None and x.bytes_per_device >= ROWS * WIDTH for x in every)


def test_unrolled_layers_that_the_stages_do_not_divide():
    plan = planned("gpipe", 3, unrolled=True)
    text = words(plan.report())
    assert "That adds 1 padding layer" in text
    assert "Since the layers are unrolled and the stages do not divide the layers" in text
    assert {x.layers for x in activations(plan, "kept")} == {(0, 2)}
    assert "cannot be stored by stage" in words(plan.explain("params/layers/0", max_layouts=1))


@pytest.mark.slow
def test_recomputed_and_offloaded_values_are_in_all_the_layers():
    def tight(**options):
        plan = planned("gpipe", 8, **options)
        with pytest.raises(tp.InfeasibleError) as refusal:
            plan.what_if(memory_limit=1)
        return plan.what_if(memory_limit=refusal.value.least_bytes * 1.02)

    lean, hosted = tight(recompute=True), tight(offload=True)
    assert {x.layers for x in activations(lean, "recomputed")} == {(0, 7)}
    rows = activations(hosted, "offloaded")
    assert {x.layers for x in rows} == {(0, 7)}
    assert 0 < sum(x.bytes_per_device for x in rows) <= hosted.cost.host_bytes
    keeping = hosted.report().summary.keeping
    seconds = keeping.leaf_transfer_seconds + sum(
        x.seconds for x in keeping.activations if x.treatment == "offloaded"
    )
    assert seconds == pytest.approx(hosted.cost.transfer_seconds)


@pytest.mark.parametrize(
    ("weights", "rows", "kind"),
    [(P("a"), P("b"), "data parallel"), (P("a", "b"), P("b"), "FSDP")],
)
def test_the_scheme_names_the_stages_and_the_other_axes(weights, rows, kind):
    step, params, _ = program()
    pins = {"params/layers": weights, "params/first": P()}
    x = jax.ShapeDtypeStruct((64 * ROWS, WIDTH), "float32")
    mesh = slow_mesh(2, 2, flops=1e9, link_bandwidth=1e8)
    plan = tp.plan_sharding(step, params, x, mesh=mesh, pipeline=PIPELINES["1f1b"], pins=pins)
    scheme = plan._without_baselines.scheme
    assert scheme.name == f"pipeline stages + {kind}"
    assert scheme.axes[0].startswith("Over a (2): pipeline stages")
    assert scheme.axes[1].startswith(f"Over b (2): {kind}")


def test_a_head_on_the_last_stage_is_said_to_be_there():
    mesh = slow_mesh(2, 2, flops=1e12, link_bandwidth=1e3)
    plan = tp.plan_sharding(*program(), mesh=mesh, pipeline=PIPELINES["gpipe"])
    assert plan.report().summary.staged.holds_ends
    assert "runs on the stage where that pass ends" in words(plan.report())


def test_a_plan_that_took_no_pipeline_says_why_in_one_sentence():
    plan = planned(True)
    assert plan.pipeline is None
    sentence = f"There is no pipeline, because {plan._planned.pipelining.reason}."
    assert f"Pipeline {sentence}" in words(plan.report()) and "bubble " not in plan.report()[:900]
    assert sentence in words(plan.explain("pipeline"))
    assert plan.export_rules().predicted["plan"].step_seconds == plan.cost.step_seconds


def test_a_refusal_with_a_pipeline_still_says_what_would_fit():
    limit = planned("gpipe").cost.peak_bytes // 2
    with pytest.raises(tp.InfeasibleError, match=r"(?s)with the pipeline of.*found to fit with"):
        tp.plan_sharding(*program(), mesh=MESH, pipeline=PIPELINES["gpipe"], memory_limit=limit)


def test_a_plan_that_considered_none_says_nothing_but_how_to_ask():
    plan = planned(None)
    for page in (plan.report(), plan.report().to_html(), plan.report().to_json(), plan.diff(plan)):
        assert not re.search(r"(?<!_)pipelin|bubble", page, re.IGNORECASE)
    assert "pipeline=True" in plan.explain("pipeline")
    assert json.loads(plan.explain("pipeline").to_json())["pipelining"] is None
    with pytest.raises(tp.PlanError, match="has no stages"):
        plots.stages(plan)


def test_an_argument_named_pipeline_is_explained_as_any_other():
    plan = tp.plan_sharding(lambda pipeline: pipeline * 2, np.ones(8), mesh=MESH)
    assert plan.explain("pipeline", max_layouts=1).startswith("pipeline is ")


def test_explain_gives_the_trials_and_marks_the_estimates():
    plan = planned(tp.Pipeline(schedule="1f1b"))
    answer, trials = plan.explain("pipeline"), plan._planned.pipelining.trials
    assert len(json.loads(answer.to_json())["pipelining"]["trials"]) == len(trials) > 1
    for trial in trials:
        (row,) = (x for x in answer.splitlines() if x.strip().startswith(trial.name))
        assert row.endswith("solved" if trial.is_solved else "rough estimate")


def test_questions_keep_the_pipeline():
    plan = planned("gpipe")
    assert "split by stage" in words(plan.explain("params/layers", max_layouts=1))
    assert "weight of the layers" not in words(plan.explain("params/first", max_layouts=1))
    other = plan.what_if({"params/layers": P()})
    assert other.pipeline == plan.pipeline
    assert "by stage only for use" in words(other.explain("params/layers", max_layouts=1))
    assert "keeps the pipeline of the plan" in words(other.explain("pipeline"))
    assert "The pipeline differs" not in plan.diff(other)
    diff = planned(None).diff(plan)
    assert f"pipeline none {plan.pipeline}" in words(diff) and "The pipeline differs" in diff
    assert json.loads(diff.to_json())["after"]["pipelining"]["chosen"]["stages"] == 2


def test_the_frames_show_the_ops_that_run():
    plan = planned("1f1b")
    assert {"take_row", "put_row", "add_row"} <= set(plan.ops.op)
    assert set(plan.ops.id) <= set(plan.graph)
    assert plan.tensors.set_index("path").shape[0] == 5
    assert list(plan.alternatives.mesh) == [plan.mesh]
    baselines = plan.baselines({"params/layers": P("a")})
    assert baselines.compute_seconds[1] < plan.cost.compute_seconds - plan.cost.bubble_seconds / 2
    assert list(baselines.scheme)[-1] == "your specs"


@pytest.mark.parametrize("name", PIPELINES)
def test_the_ticks_follow_the_microbatches_and_add_up_to_the_bubble(name):
    plan = planned(name)
    turns, pipeline = Lanes(plan._planned).turns, plan.pipeline
    assert (turns.starts[1:] >= (turns.starts + turns.seconds)[:-1] * (1 - 1e-9)).all()
    assert turns.idle @ turns.seconds == pytest.approx(plan.cost.bubble_seconds, rel=0.02)
    there = [0, 1] * pipeline.repeats
    for number in range(pipeline.microbatches):
        at = np.nonzero((turns.microbatches == number) & (turns.kinds != "idle"))
        assert list(at[1]) == there + there[::-1]
        assert list(turns.kinds[at]) == ["forward"] * len(there) + ["backward"] * len(there)


def test_the_plots_show_the_stages_and_the_bubble():
    plan = planned("gpipe")
    axes = iter(Figure(figsize=(18, 14)).subplots(4, 2).flat)
    ax = plots.stages(plan, ax=next(axes))
    cells = {x.get_gid(): len(x.get_paths()) for x in ax.collections}
    assert cells == {"forward": 8, "backward": 8, "idle": 4}
    assert sorted(x.get_text() for x in ax.texts) == sorted("0123" * 4)
    assert [x.get_text() for x in ax.get_yticklabels()] == ["stage 1", "stage 0"]

    lane = next(x for x in plots.timeline(plan, ax=next(axes)).patches if x.get_gid() == "bubble")
    tops, edges, floor = lane.get_data()
    seconds = (tops - floor) @ np.diff(edges) / 0.8
    assert seconds == pytest.approx(plan.cost.bubble_seconds, rel=0.02)
    (bar,) = plots.time_breakdown(plan, ax=next(axes)).containers[-1]
    assert bar.get_width() == plan.cost.bubble_seconds

    for draw in (plots.memory_timeline, plots.link_traffic, plots.graph):
        draw(plan, ax=next(axes))
    plots.shards(plan, "params/layers", ax=next(axes))
    plots.scaling([plan], ax=next(axes)).figure.draw_without_rendering()
    plots.frontier(plan, ["1MiB"], ax=Figure().add_subplot())


def test_the_trace_has_the_bubble_and_the_stages_if_there_is_room(tmp_path):
    def tracks(**options):
        planned("gpipe").export_trace(file := tmp_path / "trace.json", **options)
        events = json.loads(file.read_text())["traceEvents"]
        names = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
        slices = [x for x in events if x["ph"] == "X"]
        return {name: [x for x in slices if x["tid"] == tid] for tid, name in names.items()}

    found = tracks()
    forward = [f"forward {x}" for x in range(4)]
    assert [x["name"] for x in found["stage 1"]][:6] == ["idle", *forward, "backward 3"]
    seconds = sum(x["args"]["bubble_seconds"] for x in found["bubble"])
    assert seconds == pytest.approx(planned("gpipe").cost.bubble_seconds, rel=0.02)
    assert tracks(max_events=10).keys() & {"bubble", "stage 0"} == {"bubble"}


def test_very_many_ticks_are_drawn_as_shares():
    step, params, _ = program()
    x = jax.ShapeDtypeStruct((1024, WIDTH), "float32")
    plan = tp.plan_sharding(step, params, x, mesh=MESH, pipeline=tp.Pipeline(2, "a", 512, 1))
    page = plan.report().to_html()
    assert "too many to draw" in page and "<text" not in page and len(page) < 100_000
    assert not plots.stages(plan, ax=Figure().add_subplot()).texts


@pytest.mark.parametrize("name", ["1f1b", True])
def test_a_saved_plan_has_the_same_report_with_its_program_or_without(name, tmp_path):
    plan = planned(name)
    plan.save(path := tmp_path / "plan.json")
    loaded = tp.load_plan(path, program()[0])
    assert (loaded.fingerprint, loaded.pipeline) == (plan.fingerprint, plan.pipeline)
    for report in (loaded.report(), Report(read_summary(path))):
        assert report.to_html() == plan.report().to_html()
    assert ("Stages over the step" in report.to_html()) == bool(plan.pipeline)
    plan.report().save(path)
    assert Report(read_summary(path)) == plan.report()


def test_the_cache_keeps_the_pipeline_and_its_reason(tmp_path):
    options = {"mesh": MESH, "pipeline": PIPELINES["gpipe"], "cache_dir": tmp_path}
    first, second = (tp.plan_sharding(*program(), **options) for _ in range(2))
    assert len(list(tmp_path.iterdir())) == 1 and second.fingerprint == first.fingerprint
    assert second.explain("pipeline") == first.explain("pipeline")


def test_another_jax_keeps_the_pipeline(tmp_path):
    (plan := planned("circular")).save(path := tmp_path / "plan.json")
    document = {**envelope.loads(path.read_bytes()), "written_by": {"jax": "0.9.0"}}
    path.write_bytes(envelope.dumps(document))
    with pytest.warns(match="solved again"):
        loaded = tp.load_plan(path, program(square=lambda x: x * x * 1.0)[0])
    assert (loaded.pipeline, loaded.in_specs) == (plan.pipeline, plan.in_specs)
    assert "Pipeline bubble" in loaded.report()


def test_the_program_is_exported_but_rules_are_refused():
    plan = planned("circular")
    assert "collective_permute" in plan.stablehlo()
    assert "collective_permute" in plan.export().mlir_module()
    flags = (
        "ici_pipeline_parallelism=2 num_layers_per_pipeline_stage=1 num_pipeline_repeats=2 "
        "num_pipeline_microbatches=4"
    )
    with pytest.raises(tp.PlanError, match=f"pipeline=False.*{flags}.*not predicted"):
        plan.export_rules()
    with pytest.raises(tp.PlanError, match="MaxText needs the stages to divide"):
        planned("gpipe", 3, unrolled=True).export_rules(form="maxtext")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unrolled", "recompute"),
    [
        (False, False),
        (False, True),
        (True, False),
        (True, True),
    ],
)
@pytest.mark.parametrize("constraints", ["keep", "baseline"])
def test_constraints_inside_the_layers_and_outside(constraints, unrolled, recompute):
    sharding = NamedSharding(jax.sharding.AbstractMesh((2, 2), ("a", "b")), P(None, None))
    step = program(4, unrolled, lambda x: jax.lax.with_sharding_constraint(x, sharding))
    options = {"constraints": constraints, "recompute": recompute}
    plan = tp.plan_sharding(*step, mesh=MESH, pipeline=PIPELINES["gpipe"], **options)
    summary = plan.report().summary
    if constraints == "keep":
        assert len(summary.constraints.places) == 3
        assert summary.constraints.ignored.step_seconds <= 1.01 * plan.cost.step_seconds
    else:
        own = summary.baselines[0]
        assert own.scheme == "the program's own layout"
        assert "No baseline is pipelined" in plan.report()
        plain = tp.plan_sharding(*step, mesh=MESH, pipeline=False, **options)
        assert own.predicted.flops <= 1.1 * plain.report().summary.baselines[0].predicted.flops
