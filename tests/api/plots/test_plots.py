import itertools

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import torusplan as tp
from support import slow_mesh
from torusplan import ops, plots
from torusplan.models import mlp
from torusplan.plots import _canvas

pyplot.switch_backend("agg")

NO_RINGS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")


def train(mesh, batch_size=64, **options):
    config = mlp.Config(batch_size, (32, 64, 32))
    return tp.plan_sharding(
        mlp.train_step(config), *mlp.shapes(config), mesh=mesh, donate_argnums=0, **options
    )


def reshard(mesh, before, after, shape=(64, 64), name="x", **options):
    x = ops.variable(shape, name=name, sharding=before)
    return tp.plan_sharding(ops.shard(x, after), mesh=mesh, **options)


@pytest.fixture(scope="module")
def plan():
    return train(
        slow_mesh(4, flops=1e8, link_bandwidth=1e7, launch_latency=0, asynchronous=NO_RINGS)
    )


@pytest.fixture(scope="module")
def looped():
    """Eight trips, each of which gathers its weight."""

    mesh = slow_mesh(4, link_bandwidth=1e6)
    by_rows = NamedSharding(mesh.abstract_mesh, P("a"))

    def run(weights, x):
        def layer(x, w):
            return jnp.tanh(x @ jax.lax.with_sharding_constraint(w, by_rows)), None

        return jax.lax.scan(layer, x, weights)[0]

    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(8, 16, 16), (256, 16)])
    pins = {"weights": P(None, "a"), "x": P("a")}
    return tp.plan_sharding(run, *shapes, mesh=mesh, pins=pins)


@pytest.fixture
def ax():
    return Figure(figsize=(9, 7)).add_subplot()


def line(ax, label):
    (found,) = [x for x in ax.lines if x.get_label().startswith(label)]
    return np.array(found.get_xydata())


def texts(ax):
    return [text.get_text() for text in ax.texts]


def caption(ax):
    return " ".join(ax.get_xlabel().split())


DRAW = {
    "frontier": lambda plan, **k: plots.frontier(plan, ["1MiB"], **k),
    "graph": plots.graph,
    "link_traffic": plots.link_traffic,
    "memory_timeline": plots.memory_timeline,
    "scaling": lambda plan, **k: plots.scaling([plan], **k),
    "shards": lambda plan, **k: plots.shards(plan, "batch/x", **k),
    "time_breakdown": plots.time_breakdown,
    "timeline": plots.timeline,
    "torus_vs_ring": lambda plan, **k: plots.torus_vs_ring(getattr(plan, "mesh", plan), **k),
}


@pytest.mark.parametrize("name", sorted({*plots.__all__} - {"stages"}))  # It needs a pipeline.
def test_a_plot_draws_only_into_its_axes_and_refuses_other_things(name, plan):
    figure, settings = Figure(), matplotlib.rcParams.copy()
    ours, theirs = figure.subplots(2)
    children = len(theirs.get_children())
    assert DRAW[name](plan, ax=ours) is ours
    figure.draw_without_rendering()
    assert ours.get_title() and len(theirs.get_children()) == children
    with pytest.raises(tp.PlanError, match="got a int"):
        DRAW[name](3)
    with pytest.raises(tp.PlanError, match="one matplotlib Axes, got a Figure"):
        DRAW[name](plan, ax=figure)
    assert matplotlib.rcParams == settings and not pyplot.get_fignums()


@pytest.mark.parametrize(
    "names",
    [
        ("time_breakdown", "memory_timeline", "link_traffic", "shards"),
        ("frontier", "scaling", "graph", "torus_vs_ring"),
    ],
)
def test_small_cells_keep_their_width_and_nothing_overprints(names, plan):
    figure = Figure(figsize=(8, 6), layout="constrained")
    cells = [DRAW[x](plan, ax=ax) for x, ax in zip(names, figure.subplots(2, 2).flat, strict=True)]
    figure.draw_without_rendering()
    for ax in cells:
        assert ax.bbox.width > 2 * figure.dpi
        low, high = ax.get_xlim()
        ticks = [x for x in ax.get_xticklabels() if low <= x.get_position()[0] <= high]
        boxes = [x.get_window_extent() for x in ticks]
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
        if legend := ax.get_legend():
            box = legend.get_window_extent()
            assert all(ax.bbox.contains(*corner) for corner in box.corners())
            marked = (x.get_xydata() for x in ax.lines if x.get_marker() != "None")
            assert not any(box.count_contains(ax.transData.transform(x)) for x in marked)


def test_what_is_not_drawn_is_not_described():
    quiet = reshard(slow_mesh(2), P("a"), P("a"))
    first, second, third = Figure().subplots(3)
    assert "sends nothing" in caption(plots.link_traffic(quiet, ax=first))
    assert first.collections[0].colorbar is None
    assert "Orange" not in caption(plots.graph(quiet, ax=second))
    assert plots.torus_vs_ring("ring:8", ax=third).lines[1].get_label().endswith("about as long")


def test_without_axes_a_plot_makes_its_own_figure(plan):
    ax = plots.memory_timeline(plan)
    assert pyplot.get_fignums() == [ax.figure.number]
    pyplot.close(ax.figure)


def test_torus_and_ring_over_payload_are_the_models_times(ax):
    plots.torus_vs_ring(tp.TorusCostModel((4, 4, 4)), ax=ax)
    assert line(ax, "torus")[-1] == pytest.approx([2**30, 53.705e-3], rel=1e-4)
    assert line(ax, "flat ring")[-1] == pytest.approx([2**30, 70.590e-3], rel=1e-4)
    ax.clear()
    mesh = tp.DeviceMesh((16, 4), machine="tpu-v5p:4x4x4")
    for nbytes, seconds in line(plots.torus_vs_ring(mesh, nbytes="1MiB", ax=ax), "torus"):
        assert seconds == pytest.approx(mesh.collective_seconds("all_reduce", nbytes, (0, 1)))


@pytest.mark.parametrize(
    "model, chips, machine",
    [("tpu-v5e:2x4", 256, "tpu-v5e:16x16"), (tp.Machine((2, 2)), 32, tp.Machine((4, 8)))],
)
def test_torus_and_ring_over_size_keep_the_hardware(model, chips, machine, ax):
    seconds = dict(line(plots.torus_vs_ring(model, over="size", ax=ax), "torus"))
    mesh = tp.DeviceMesh.from_machine(machine)
    assert seconds[chips] == mesh.collective_seconds("all_reduce", 2**30, mesh.names)


def test_the_classic_model_grows_in_its_best_shapes(ax):
    plots.torus_vs_ring(tp.TorusCostModel((1, 1, 2)), over="size", ax=ax)
    assert dict(line(ax, "torus"))[64] == pytest.approx(53.705e-3, rel=1e-4)


def test_the_breakdown_has_each_baselines_times_and_marks_those_that_do_not_fit(plan, ax):
    rows = train(plan.mesh, overlap=False).baselines().set_index("scheme")  # With no prefetching.
    tight = plan.what_if(memory_limit=int(rows.peak_bytes["data parallel"]) - 1)
    rows = tight.baselines()
    plots.time_breakdown(tight, ax=ax)
    compute, exposed, hidden = (np.array([x.get_width() for x in bars]) for bars in ax.containers)
    np.testing.assert_allclose(compute + exposed, rows.step_seconds)
    np.testing.assert_allclose(exposed + hidden, rows.communication_seconds)
    assert hidden.any() and not rows.fits.all()
    assert ["does not fit" not in text for text in texts(ax)] == list(rows.fits)


@pytest.mark.parametrize("name", ["plan", "looped"])
def test_the_stacked_memory_peaks_at_the_plans_peak(name, request, ax):
    plan = request.getfixturevalue(name)
    plots.memory_timeline(plan, ax=ax)
    tops = [layer.get_paths()[0].vertices[:, 1].max() for layer in ax.collections]
    assert tops[0] < tops[-1] == plan.cost.peak_bytes == line(ax, "peak")[0, 1]
    assert line(ax, "limit")[0, 1] == plan.memory_limit
    assert texts(ax) == (["1 of 8 trips"] if name == "looped" else [])


def test_the_frontier_falls_from_the_least_memory_to_the_fastest_plan(plan, ax):
    peaks, seconds = line(plots.frontier(plan, ax=ax), "best plan").T
    with pytest.raises(tp.InfeasibleError) as refusal:
        plots.frontier(plan, [1, 2])
    assert peaks[0] == refusal.value.least_bytes and len(peaks) > 1
    assert (np.diff(peaks) > 0).all() and (np.diff(seconds) < 0).all()
    assert seconds[-1] == pytest.approx(plan.cost.step_seconds)
    for row in plan.baselines().itertuples():
        (point,) = [x for x in ax.lines if x.get_label() == row.scheme]
        assert point.get_xydata().tolist() == [[row.peak_bytes, row.step_seconds]]


def test_the_ideal_follows_the_devices_and_the_batch(ax):
    plans = [train(slow_mesh(4)), train(slow_mesh(2)), train(slow_mesh(8), batch_size=256)]
    plots.scaling(pd.DataFrame({"plan": [*plans, None]}), ax=ax)
    four, two, eight = (plan.cost.step_seconds for plan in plans)
    assert line(ax, "plan").tolist() == [[2, two], [4, four], [8, eight]]
    np.testing.assert_allclose(line(ax, "ideal")[:, 1], [two, two / 2, two], rtol=0.02)


@pytest.mark.parametrize(
    "shape, spec",
    [((), P()), ((16,), P("b")), ((8, 8), P(("b", "a"))), ((2, 4, 6, 8), P(None, "b", None, "a"))],
)
def test_each_cell_has_the_slice_that_jax_gives_its_device(shape, spec, ax):
    mesh = jax.make_mesh((2, 4), ("a", "b"))
    plots.shards(reshard(mesh, spec, spec, shape), "x", ax=ax)
    held = NamedSharding(mesh, spec).devices_indices_map(shape)
    assert len(ax.texts) == 8
    for text in ax.texts:
        column, row = text.get_position()
        ranges = [f"{x.start}:{x.stop}" if x.stop else ":" for x in held[mesh.devices[row, column]]]
        assert text.get_text().replace("\n", " ") == (f"[{', '.join(ranges)}]" if shape else "all")


def test_thousands_of_shards_are_told_apart_by_colour(ax):
    x = ops.variable((2048, 8), name="x", sharding=P(("b", "a")))
    plots.shards(tp.plan_sharding(x, mesh=tp.DeviceMesh((32, 64), ("a", "b"))), x, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), np.arange(2048).reshape(64, 32).T)
    assert not ax.texts and ax.images[0].colorbar


def test_a_partial_result_is_not_called_a_copy(ax):
    x, w = ops.variable((8, 64), sharding=P(None, "a")), ops.variable((64, 8), sharding=P("a"))
    y = x @ w
    title = plots.shards(tp.plan_sharding(ops.relu(y), mesh=slow_mesh(4)), y, ax=ax).get_title()
    assert "still to be reduced over a" in title and "copies" not in title


def links(ax):
    """The bytes of each drawn piece of a link, by its two ends."""
    drawn = ax.collections[0]
    ends = (tuple(map(tuple, x.round(2).tolist())) for x in drawn.get_segments())
    return dict(zip(ends, drawn.get_array().filled(0), strict=True))


def test_a_gather_loads_only_the_links_of_its_axis(ax):
    drawn = links(plots.link_traffic(reshard(slow_mesh(4, 2, wrap=False), P("a"), P()), ax=ax))
    shard_bytes = 64 * 64 * 4 // 4
    along = {((x, y), (x + 1, y)): [3, 2, 3][x] * shard_bytes for x in range(3) for y in range(2)}
    assert drawn == along | {((x, 0), (x, 1)): 0 for x in range(4)}
    assert "(a): line of 4, up to 12.00 KiB" in caption(ax) and "line of 2, idle" in caption(ax)


def test_a_loops_traffic_counts_every_trip_and_wraps_around(looped, ax):
    drawn = links(plots.link_traffic(looped, ax=ax))
    assert list(drawn.values()) == [8 * 16 * 16 * 4 * 3 / 8] * 5
    assert {((3, 0), (3.45, 0)), ((0, 0), (-0.45, 0))} < drawn.keys()


def test_a_reduce_scatter_that_the_compiler_rewrites_loads_links_as_an_all_reduce(ax):
    def busiest_share(columns):
        def scatter(x, w):
            return x @ w

        shapes = (jax.ShapeDtypeStruct(x, "float32") for x in [(3, 2**20), (2**20, columns)])
        pins = {"x": P(None, "a"), "w": P("a"), "out": P(None, "a")}
        mesh = tp.DeviceMesh((4,), ("a",), tp.Machine((4,), chip="tpu-v5p"))
        plan = tp.plan_sharding(scatter, *shapes, mesh=mesh, pins=pins)
        ax.clear()
        return max(links(plots.link_traffic(plan, ax=ax)).values()) / (3 * columns * 4)

    assert busiest_share(512) == 3 / 8
    assert busiest_share(64) == 3 / 4  # Its shards are not whole tiles.


@pytest.mark.parametrize(
    "machine, label, note",
    [
        ("tpu-v5p:8x16x16", "x = 0, and 7 alike", "↗ x"),
        ("2 x tpu-v5e:2x4", "slice = 1", "switch of 2"),
        ("tpu-v5e:16x16", "", "100% of the bytes take one ring"),
    ],
)
def test_layers_switches_and_averages_are_named(machine, label, note, ax):
    mesh = tp.DeviceMesh([tp.Machine.parse(machine).num_devices], ["a"], machine)
    plots.link_traffic(reshard(mesh, P("a"), P(), (2048, 8)), ax=ax)
    assert label in texts(ax) and note in caption(ax)


def test_a_small_graph_shows_every_op_and_its_reshards_in_orange(looped, ax):
    plots.graph(looped, ax=ax)
    assert [text.split("\n")[0] for text in texts(ax)] == [
        *("weights", "x", "all_gather", "dot_general", "tanh", "out")
    ]
    assert "all_gather\nover a\n1.00 KiB, 8 times" in texts(ax)
    names = {text.get_position(): text.get_text().split("\n")[0] for text in ax.texts}
    orange = [x for x in ax.patches if to_hex(x.get_edgecolor()) == _canvas.ORANGE.lower()]
    edges = {tuple(names[tuple(end)] for end in x.get_path().vertices[[0, -1]]) for x in orange}
    assert edges == {("weights", "all_gather"), ("all_gather", "dot_general")}
    assert len(ax.patches) == 5 and "merged" not in caption(ax)


def test_a_contracted_graph_keeps_every_collective_and_no_boxes_overlap(plan, ax):
    plots.graph(plan, count=30, ax=ax).figure.draw_without_rendering()
    kinds = [text.split("\n")[0] for text in texts(ax) if "\nover " in text]
    assert kinds == list(plan.collectives.kind) != [] and "merged" in caption(ax)
    frames = [text.get_bbox_patch().get_window_extent() for text in ax.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(frames, 2))


def test_a_long_graph_shows_the_window_that_communicates(ax):
    y = ops.variable((8, 8), name="x", sharding=P("a"))
    w = ops.variable((8, 8), name="w", sharding=P())
    for layer in range(40):
        y = ops.shard(
            ops.tanh(y @ w), P("a") if layer < 30 else P(None, "a") if layer == 30 else P()
        )
    plan = tp.plan_sharding(y, mesh=slow_mesh(2, flops=1e15))
    plots.graph(plan, count=6, ax=ax)
    assert len(ax.texts) < 12 and any("\nover a" in text for text in texts(ax))
    ax.clear()
    assert "collectives 2 to 7 of" in caption(plots.graph(plan, start=2, count=6, ax=ax))
    assert "Dashed" in caption(ax)
    assert "Dashed" not in caption(plots.graph(plan, start=0, count=6, ax=ax))


def test_a_users_names_are_not_read_as_mathematics():
    mesh = slow_mesh(2, names=[r"$\no$"], name=r"$\such$")
    plan = reshard(mesh, P(r"$\no$"), P(), name=r"$\macro$")
    first, second, third = Figure().subplots(3)
    plots.shards(plan, r"$\macro$", ax=first)
    plots.graph(plan, ax=second)
    plots.link_traffic(plan, ax=third).figure.draw_without_rendering()
    assert r"\$\macro\$" in first.get_title()


@pytest.mark.parametrize(
    "draw, message",
    [
        (lambda plan: plots.shards(plan, "batch/xx"), "batch/x"),
        (lambda plan: plots.shards(plan, np.ones(3)), "a path or a node"),
        (lambda plan: plots.frontier(plan, "8GiB"), "must be a list"),
        (lambda plan: plots.frontier(plan, []), "is empty"),
        (lambda plan: plots.scaling([]), "no plan to draw"),
        (lambda plan: plots.scaling(plan), "a list of plans"),
        (lambda plan: plots.graph(plan, start=999), "start must be from 0"),
        (lambda plan: plots.graph(plan, count=0), "count must be at least 1"),
        (lambda plan: plots.torus_vs_ring(plan), "plan.mesh"),
        (lambda plan: plots.torus_vs_ring(plan.mesh, over="time"), "'payload' or 'size'"),
        (lambda plan: plots.torus_vs_ring(tp.Machine((1,))), "one device"),
        (
            lambda plan: plots.link_traffic(reshard(plan.mesh, P("a"), P(), cost_model="classic")),
            "cost_model='multiport'",
        ),
    ],
)
def test_bad_input_is_refused_before_any_figure_is_made(draw, message, plan):
    with pytest.raises(tp.PlanError, match=message):
        draw(plan)
    assert not pyplot.get_fignums()
