"""Ties each op's strategy to a decision, which is one node of the solver's problem.

The ops of a port share a decision. So does a cheap op with the reader that it is fused into,
which shrinks the problem severalfold but is not exact. Kernels that pass each other residuals share
one too, without which they could be wrong.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torusplan.planner.analysis.analyser import Analysis
from torusplan.planner.base.layout import Bundles, Layout, Shape
from torusplan.planner.ir.operations import Op, Operand, Pin, Port, ShardMap, Use, is_regenerated
from torusplan.planner.program.strategies import Strategies, Strategy, from_factors, of_boundary
from torusplan.planner.program.twins import residuals_of, shared_split, whole_split
from torusplan.planner.rules.rule import Rule, Work
from torusplan.planner.search.variants import with_variants


@dataclass(frozen=True, eq=False)
class Options:
    """The strategy that an op takes under each choice of its decision. Alike ops share one."""

    strategies: Strategies
    picks: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, choice: int) -> Strategy:
        return self.strategies.all[self.picks[choice]]

    @functools.cached_property
    def operands(self) -> list[tuple[Layout, ...]]:
        """For each operand, its layout under each choice."""
        return list(zip(*(self.strategies.all[i].operands for i in self.picks), strict=True))

    @functools.cached_property
    def results(self) -> list[tuple[Layout, ...]]:
        """For each result, its layout under each choice."""
        return list(zip(*(self.strategies.all[i].results for i in self.picks), strict=True))

    @functools.cached_property
    def parts(self) -> tuple[np.ndarray, np.ndarray]:
        """`work_parts` and `tensor_parts` under each choice."""
        picks = list(self.picks)
        return self.strategies.work_parts[picks], self.strategies.tensor_parts[picks]


@dataclass(frozen=True, eq=False)
class Decisions:
    """For each op, the op or port that stands for its decision, and its options."""

    leaders: dict[Op, Op | Port]
    options: dict[Op, Options]


def find_decisions(
    analysis: Analysis, mesh_shape: Shape, bundles: Bundles, follow: bool
) -> Decisions:
    """List every op's options. Without `follow`, fused ops decide for themselves."""
    leaders: dict[Op, Op | Port] = {}
    options: dict[Op, Options] = {}
    sending = functools.cache(_sending)

    def strategies_of(op: Op) -> Strategies:
        plain, rule = _strategies(op, analysis, mesh_shape, bundles), analysis.rules[op]
        return sending(plain, rule) if rule.sends else plain

    for twins in _twins(analysis):
        leaders |= dict.fromkeys(twins, twins[0])
        options |= _split_alike(twins, list(map(strategies_of, twins)), analysis)
    for op in reversed([op for op in analysis.graph.ops if op not in leaders]):
        strategies = strategies_of(op)
        use = _use_to_follow(op, analysis, follow)
        followed = use and _following(strategies, options[use.op], use.position)
        if use and followed:
            leaders[op], options[op] = leaders[use.op], followed
        else:
            pinned = [pin._replace(origin="") for pin in analysis.graph.pins_on(op)]
            leaders[op], options[op] = op.port or op, _allowed(strategies, tuple(pinned))
            options[op] = _in_stages(options[op], *_by_stage(op, analysis))
    return Decisions(leaders, options)


def _twins(analysis: Analysis) -> list[list[Op]]:
    """The ops of each set of residuals, the one with the most factors first."""
    found: dict[object, list[Op]] = {}
    for op in analysis.graph.ops:
        if residuals := residuals_of(op):
            found.setdefault(residuals, []).append(op)
    return [sorted(ops, key=lambda op: -len(analysis.rules[op].labels)) for ops in found.values()]


def _split_alike(
    twins: Sequence[Op], every: Sequence[Strategies], analysis: Analysis
) -> dict[Op, Options]:
    """The first op's splits that all can take. Each copies its mapped dimensions too, if it can."""
    residuals = residuals_of(twins[0])
    assert residuals
    numbers = [
        {whole_split(analysis.rules[op], x): i for i, x in enumerate(own.all)}
        for op, own in zip(twins, every, strict=True)
    ]
    rows = [
        [own.get(split, own.get(shared_split(split, residuals), -1)) for own in numbers]
        for split in numbers[0]
    ]
    rows = [row for row in rows if -1 not in row]
    firsts = _shared(every[0], tuple(row[0] for row in rows))
    allowed = set(_in_stages(firsts, *_by_stage(twins[0], analysis)).picks)
    picks = zip(*(row for row in rows if row[0] in allowed), strict=True)
    return dict(zip(twins, map(_shared, every, picks), strict=True))


def _strategies(op: Op, analysis: Analysis, mesh_shape: Shape, bundles: Bundles) -> Strategies:
    if op.port:
        return of_boundary(op, mesh_shape, bundles, op.port in analysis.partials.ports)
    rule = analysis.rules[op]
    if isinstance(op, ShardMap):
        found = Strategies([Strategy((), op.manual.operands, op.manual.results)], mesh_shape)
    else:
        factors = analysis.partials.usable(op, rule.factors)
        found = from_factors(factors, mesh_shape, bundles, partial=not rule.rounds_terms)
    return with_variants(found, rule, bundles) if rule.variants else found


def _sending(plain: Strategies, rule: Rule) -> Strategies:
    shape = plain.mesh_shape
    return Strategies((x.with_collectives(rule, shape) for x in plain.all), shape)


@functools.lru_cache(maxsize=4096)
def _allowed(strategies: Strategies, pins: Sequence[Pin]) -> Options:
    """The strategies whose one layout agrees with every pin."""

    def agrees(strategy: Strategy) -> bool:
        layouts = strategy.results or strategy.operands
        return all(pin.allows(layouts[0].dims) for pin in pins)

    return Options(strategies, tuple(i for i, s in enumerate(strategies.all) if agrees(s)))


def _by_stage(op: Op, analysis: Analysis) -> tuple[tuple[tuple[int, int], ...], int]:
    """The position and dimension of each of an op's tensors that is by stage, and their axis.

    A constant cannot be gathered, so it stays free to suit its readers.
    """
    if not (staging := analysis.graph.staging):
        return (), 0
    axis = staging.timetable.stages.axis

    def is_staged(operand: Operand) -> bool:
        return operand in staging.values and operand not in analysis.constants

    if op.port:
        inner = (x.tensor for x in op.port.arguments or op.port.results if x.region.control)
        return ((0, len(op.tensor.shape) - len(op.port.shape)),) * any(map(is_staged, inner)), axis
    tensors = enumerate((*op.operands, *op.results))
    return tuple((position, 0) for position, x in tensors if is_staged(x)), axis


@functools.lru_cache(maxsize=4096)
def _in_stages(options: Options, dims: Sequence[tuple[int, int]], axis: int) -> Options:
    """Those that give each stage its own part. An op that has none runs as it can."""

    def agrees(strategy: Strategy) -> bool:
        layouts = (*strategy.operands, *strategy.results)
        return all(layouts[position].dims[dim] == (axis,) for position, dim in dims)

    picks = tuple(i for i in options.picks if agrees(options.strategies.all[i])) if dims else ()
    return _shared(options.strategies, picks) if picks else options


@functools.lru_cache(maxsize=4096)
def _following(strategies: Strategies, reader: Options, position: int) -> Options | None:
    """The options that give a reader just the layout it needs, if each has exactly one."""
    by_result = {strategy.results[0]: i for i, strategy in enumerate(strategies.all)}
    needed = reader.operands[position]
    if len(by_result) < len(strategies.all) or any(layout not in by_result for layout in needed):
        return None
    return _shared(strategies, tuple(by_result[layout] for layout in needed))


_shared = functools.lru_cache(maxsize=4096)(Options)


def _use_to_follow(op: Op, analysis: Analysis, follow: bool) -> Use | None:
    rules = analysis.rules
    if len(op.results) != 1 or rules[op].work not in (Work.VIEW, Work.LOOP) or rules[op].sends:
        return None
    (value,) = op.results
    use = analysis.graph.uses[value][-1]
    if is_regenerated(op):
        return use
    if not follow or not analysis.fusion.is_inner(value) or _keeps_whole(use.op, rules[use.op]):
        return None
    # A sum may be best reduced here, and a smaller result best resharded here.
    sizes = [x.nbytes for _, x in op.values() if x.shape]
    if value in analysis.partials.reductions and len(sizes) > 1:
        return None
    return None if len(sizes) == 1 and sizes[0] > value.nbytes else use


def _keeps_whole(op: Op, rule: Rule) -> bool:
    """Whether an op cannot split some dimension freely, which its followers then could not."""
    return bool(rule.sends) or any(
        size > 1 and not dim
        for operand, dims in zip(op.operands, rule.factors.operands, strict=True)
        for size, dim in zip(operand.shape, dims, strict=True)
    )
