"""Says how much more each stretch of a forward pass holds, once its graph is in stages."""

from collections.abc import Sequence
from dataclasses import replace

from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.stages import Timetable
from torusplan.planner.keeping.stretches import Stretch
from torusplan.planner.pipelining.layers import Layers, microbatch_loop


def in_pipeline(stretches: Sequence[Stretch], graph: Graph) -> list[Stretch]:
    """The same stretches, as they are in the `stages` that a graph is to run in."""
    if graph.stages is None:
        return list(stretches)
    layers = Layers(microbatch_loop(graph.root))
    table = Timetable(graph.stages, layers.loop.params["length"], layers.count)
    before = set(layers.parts.before)

    def changed(stretch: Stretch) -> Stretch:
        if stretch.pair and stretch.pair.forward is layers.forward:
            return replace(stretch, free=stretch.free | layers.steady_inside, timetable=table)
        is_early = before.issuperset([stretch.pair.forward] if stretch.pair else stretch.items)
        return replace(stretch, copies=table.microbatches) if is_early else stretch

    return [x for x in map(changed, stretches) if x.needed.keys() - x.free]
