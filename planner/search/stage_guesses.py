"""Ranks pipelines by a rough closed form, since each one takes a search of its own to price.

Inside a stage it assumes the best of tensor parallelism over some axes and data parallelism over
the rest, with the weights whole or split there. No reported time comes from it unlabelled.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from torusplan.planner.analysis.analyser import analyse
from torusplan.planner.base.layout import Axes, group_size, real_axes, single_axes, unions
from torusplan.planner.hardware.compiler import habits_of, heap_share
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.hardware.network import Network
from torusplan.planner.ir.graph import Graph, downstream, upstream
from torusplan.planner.ir.operations import Argument, Op, Region, Role, Value
from torusplan.planner.ir.stages import Timetable
from torusplan.planner.pipelining.holding import stretches_of
from torusplan.planner.pipelining.layers import Layers, entering, microbatch_loop, ports_of
from torusplan.planner.pipelining.totals import Totals
from torusplan.planner.rules.rule import Work
from torusplan.planner.search.choose import Terms
from torusplan.planner.search.cuts import Cutter
from torusplan.planner.search.menu import Freedom, base_graph
from torusplan.planner.search.rates import Rates
from torusplan.planner.search.roofline import Roofline

_USABLE_SHARE = 0.92  # Of the limit. The rest is for the embedding, the head and what is gathered.
_EXPOSED_MODEL = 0.5  # Of a product's own collectives, where any can be hidden.
_EXPOSED_DATA = 0.15  # Of the weights' gathers and their gradients' reductions, likewise.
_AXIS_PRICE = 0.1  # Of the step, for each mesh axis. A plainer mesh is solved sooner, and better.


class Guess(NamedTuple):
    """The lesser of two is the more promising. `excess_bytes` is how far it is from fitting."""

    excess_bytes: int
    seconds: float
    timetable: Timetable
    network: Network

    @property
    def rank(self) -> tuple[int, float]:
        """What guesses are sorted by."""
        axes = len(real_axes(self.network.mesh.shape))
        return self.excess_bytes, self.seconds * (1 + _AXIS_PRICE * axes)


class Guesser:
    """Knows one program's layers. Its sizes are those of one layer, for the whole batch."""

    def __init__(self, prepared: Graph, machine: Machine, freedom: Freedom, terms: Terms) -> None:
        self._machine, self._freedom, self._terms = machine, freedom, terms
        graph = base_graph(prepared, freedom)
        analysis = analyse(graph, habits_of(machine))
        self.layers = layers = Layers(microbatch_loop(graph.root))
        count, roofline = layers.loop.params["length"], Roofline(analysis, machine)

        def seconds(ops: Iterable[Op]) -> float:
            return math.fsum(op.region.count * roofline.even_seconds(op) for op in ops)

        inner, adding = {op for x in layers.scans for op in x.ops()}, _adding_up(layers, graph)
        ends = set(Region(items=[*layers.parts.between, *layers.parts.after]).ops()) - adding
        self._layer_seconds, self._end_seconds = seconds(inner), seconds(ends)
        self._other_seconds = seconds(set(graph.ops) - inner - adding - ends)
        stacks = (entering(x) for scan in layers.scans for x in ports_of(scan, Role.SLICE))
        weights = {x for x in stacks if x in layers.steady}
        sums = {x: x.size * dtype.itemsize for x, dtype in Totals(layers).terms.items()}
        self._end_bytes = sum(nbytes for x, nbytes in sums.items() if not layers.stacking(x))
        self._weight_bytes = sum(x.nbytes for x in weights) / layers.count
        self._sum_bytes = (sum(sums.values()) - self._end_bytes) / layers.count
        self._is_stacked = all(_is_one_argument(x, graph) for x in weights)
        self._is_cast = any(not isinstance(x.producer, Argument) for x in weights)
        carried = ports_of(layers.forward, Role.CARRY)
        self._carry_bytes = count * sum(entering(x).nbytes for x in carried)
        self._state_bytes = sum(op.tensor.nbytes for op in graph.arguments.values())
        kept = (op for op in graph.results.values() if op.port and not op.port.donated)
        self._state_bytes += sum(op.tensor.nbytes for op in kept)
        products = (x for x in layers.forward.ops() if analysis.rules[x].work is Work.MATMUL)
        self._sent_bytes = [count * x for op in products for x in _narrow_side(op, layers)]
        self._cuts = [(0.0, 0.0)]
        for stretch in (x for x in stretches_of(graph) if x.timetable):
            cutter = Cutter(stretch, Rates(analysis, machine))
            cuts = cutter.best_cuts() if freedom.recompute else [cutter.cut(())]
            scale = count * machine.num_devices * heap_share(machine)
            added = [(x.seconds - cuts[0].seconds) * count * layers.count for x in cuts]
            self._cuts = [(scale * x.nbytes, y) for x, y in zip(cuts, added, strict=True)]

    def guess(self, network: Network, table: Timetable) -> Guess:
        """For one pipeline."""
        shape, axis = network.mesh.shape, table.stages.axis
        own = tuple(x for x in real_axes(shape) if x != axis)
        models = [(), *unions(single_axes(shape), without=(axis,))]
        excess, seconds = min(
            self._in_stage(network, table, model, data, is_split)
            for model in models
            for data in [tuple(x for x in own if x not in model)]
            for is_split in ((False, True) if data else (False,))
        )
        ends, holds_ends = min((self._ends(network, table, x), x) for x in (False, True))
        seconds += self._other_seconds + self._between_stages(network, table) + ends
        table = table._replace(stages=table.stages._replace(holds_ends=holds_ends))
        return Guess(excess, float(seconds), table, network)

    def _ends(self, network: Network, table: Timetable, holds_ends: bool) -> float:
        """The head and the embedding's gradient: either they wait for one stage, or they move."""
        size, axes, count = table.stages.size, (table.stages.axis,), table.microbatches
        share = size / self._machine.num_devices
        if holds_ends:
            sent = _seconds(network, "all_reduce", share * self._end_bytes, axes)
            return size * self._end_seconds + sent
        sent = _seconds(network, "all_gather", share * self._carry_bytes / count, axes)
        return self._end_seconds + 2 * len(self.layers.scans) * count * sent

    def _is_exchanged(self, table: Timetable) -> bool:
        return table.stages.repeats > 1 or table.places > table.layers or not self._is_stacked

    def _between_stages(self, network: Network, table: Timetable) -> float:
        passes, axes = len(self.layers.scans), (table.stages.axis,)
        share = table.stages.size / self._machine.num_devices
        sent = share * self._carry_bytes / table.microbatches
        seconds = passes * table.ticks * _seconds(network, "permute", sent, axes)
        moved = table.places * (self._weight_bytes + self._sum_bytes) / self._machine.num_devices
        return seconds + self._is_exchanged(table) * _seconds(network, "all_to_all", moved, axes)

    def _in_stage(
        self, network: Network, table: Timetable, model: Axes, data: Axes, is_split: bool
    ) -> tuple[int, float]:
        """How far the layers are from fitting, and their seconds."""
        shape, machine, passes = network.mesh.shape, self._machine, len(self.layers.scans)
        wide, deep = group_size(model, shape), group_size(data, shape)
        parts, weights = wide * deep if is_split else wide, self._weight_bytes
        rounds = 1.25 * passes  # The backward pass gathers again what the forward one did not keep.
        sent = (x / table.microbatches / deep for x in self._sent_bytes)
        for_model = rounds * sum(_seconds(network, "all_gather", x, model) for x in sent)
        gather = _seconds(network, "all_gather", weights / wide, data)
        for_data = is_split * (2 * passes - 1) * gather
        moved = 2 * (passes * weights + self._sum_bytes) / parts + (passes - 1) * weights / wide
        excess, added = self._keeping(table, parts, wide * deep)
        per_run = table.stages.size / (table.layers * table.microbatches)
        run = (self._layer_seconds + added) * per_run
        run += moved / (machine.device_memory_bandwidth * machine.memory_efficiency)
        if self._terms.hidden_prices and network.asynchronous:
            exposed = _EXPOSED_MODEL * for_model + _EXPOSED_DATA * for_data
            run = max(run + exposed, for_model + for_data)
        else:
            run += for_model + for_data
        once = (not is_split) * gather * (1 + self._sum_bytes / max(1, weights))
        seconds = table.ticks * table.chunk * run + table.places / table.stages.size * once
        spare_bytes = min(self._state_bytes / machine.num_devices, machine.device_host_bytes)
        spilled = min(excess, spare_bytes) * self._freedom.offload
        seconds += spilled and 2 * spilled / machine.device_host_bandwidth
        return int(excess - spilled), seconds

    def _keeping(self, table: Timetable, parts: int, devices: int) -> tuple[float, float]:
        """The bytes over the limit, and the seconds of the least recomputation that fits."""
        is_copied = self._is_cast or self._is_exchanged(table) or parts < devices
        layer_bytes = is_copied * self._weight_bytes + self._sum_bytes
        held = self._state_bytes / self._machine.num_devices
        held += table.places / table.stages.size * layer_bytes / parts
        held += (2 if table.stages.alternates else 3) * self._carry_bytes / devices
        held += self._cuts[0][0] / table.microbatches / devices
        room = _USABLE_SHARE * self._terms.limit_bytes - held
        live = table.slots * table.chunk / table.microbatches / devices
        return min((max(0.0, live * nbytes - room), seconds) for nbytes, seconds in self._cuts)


@functools.lru_cache(maxsize=65536)
def _seconds(network: Network, kind: str, nbytes: float, axes: Axes) -> float:
    return network.seconds(kind, nbytes, axes) if axes else 0.0


def _adding_up(layers: Layers, graph: Graph) -> set[Op]:
    """The ops that add the layers' gradients to their totals, which each stage does instead."""
    stacks = [x.leave for scan in layers.scans[1:] for x in ports_of(scan, Role.STACK)]
    return downstream(graph.dag, filter(None, stacks))


def _is_one_argument(stack: Value, graph: Graph) -> bool:
    """Whether it can be stored with each stage's layers on that stage."""
    firsts = (x for x in upstream(graph.dag, [stack.producer]) if isinstance(x, Argument))
    arguments = (x.tensor for x in firsts)
    return any(x.shape[:1] == stack.shape[:1] and x.size >= stack.size for x in arguments)


def _narrow_side(product: Op, layers: Layers) -> list[int]:
    """The bytes that tensor parallelism would gather or scatter, if the product has a weight."""
    varying = [x for _, x in product.values() if x not in layers.steady_inside]
    if len(varying) == len(product.operands) or not varying:
        return []
    return [min(x.nbytes for x in (varying[0], product.results[0]))]
