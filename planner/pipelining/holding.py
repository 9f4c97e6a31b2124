"""Says how much more each stretch of a forward pass holds, once its graph is in stages."""

from dataclasses import replace

from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.stages import Timetable
from torusplan.planner.keeping.stretches import Stretch, find_stretches
from torusplan.planner.pipelining.layers import Layers, microbatch_loop


def stretches_of(graph: Graph) -> list[Stretch]:
    """`find_stretches`, as they are in any `stages` that the graph is to run in."""
    stretches = find_stretches(graph)
    if graph.stages is None:
        return stretches
    layers = Layers(microbatch_loop(graph.root))
    table = Timetable(graph.stages, layers.loop.params["length"], layers.count)
    before = set(layers.parts.before)

    def changed(stretch: Stretch) -> Stretch:
        if stretch.pair and stretch.pair.forward is layers.forward:
            return replace(stretch, free=stretch.free | layers.steady_inside, timetable=table)
        is_early = before.issuperset([stretch.pair.forward] if stretch.pair else stretch.items)
        return replace(stretch, copies=table.microbatches) if is_early else stretch

    return [x for x in map(changed, stretches) if x.needed.keys() - x.free]
