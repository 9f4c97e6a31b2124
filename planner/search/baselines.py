"""The plans that people write by hand: to start the solver from, and to compare its plan with.

Each fixes how the batch, the state and the weights of matrix products are split, as far as sizes
and pins allow. The ops between take their best such strategies.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from torusplan.planner.analysis.roles import batch_leaves, made_from, state_by_row
from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.base.layout import Axes, Layout, real_axes, unions
from torusplan.planner.ir.operations import Op, Pin, Role
from torusplan.planner.rules.rule import Work
from torusplan.planner.search.bundles import MOST_BUNDLES, bundle_axes
from torusplan.planner.search.holders import Holder
from torusplan.planner.search.space import Space
from torusplan.planner.solver import Problem, solve

_EFFORT = 0.01
_Masks = list[np.ndarray]
Choices = tuple[int, ...]


class Draft(Choices):
    """Choices that no ILP has checked yet, and the `problem` to solve in full if they are run."""

    problem: Problem


class Baselines:
    """Solves one problem under each scheme's restrictions."""

    def __init__(self, space: Space, problem: Problem) -> None:
        self._space, self._problem = space, problem
        stages = space.analysis.graph.stages
        self._stage = stages.axis if stages else None
        self._everyone = tuple(x for x in real_axes(space.network.mesh.shape) if x != self._stage)
        arguments = space.analysis.graph.arguments
        batch = batch_leaves(space.analysis)
        by_row = state_by_row(batch, space.analysis)
        others = [op for op in arguments.values() if op not in batch and op not in by_row]
        self._by_row = [(space.trees[op.results[0]], dim) for op, dim in by_row.items()]
        self._batch, self._state = (
            [space.trees[x.results[0]] for x in ops] for ops in (batch, others)
        )
        self._weights = list(_weights(space, others))
        self._kept = [x for root in space.trees.values() for x in root.children if _spans_passes(x)]
        self._kept += [x for root in self._state for _, x in root.edges() if _is_scanned(x)]
        self._free = [np.ones(size, bool) for size in space.sizes]
        self._masks: dict[Axes, _Masks] = {}

    def data_parallel(self) -> Choices:
        """The batch, and any state that it has by row, split over every device; the rest whole."""
        return self._solve(self._narrow(self._split_batch(()), self._state, _is_whole))

    def fsdp(self, model: Axes = ()) -> Iterator[Choices]:
        """The state split too, with weights kept gathered for the backward pass, and then not.

        Weights stay split over the `model` axes, which the batch is then not split over.
        """
        masks = self._narrow(self._split_batch(model), self._state, lambda x: bool(x.split_axes))
        masks = self._narrow(masks, self._state, self._is_spread)
        yield self._solve(masks)
        if self._kept:
            yield self._solve(self._narrow(masks, self._kept, self._is_spread))

    def splits_batch(self, choices: Choices, model: Axes = ()) -> bool:
        """Whether sizes and pins let the batch's rows be split over all but the `model` axes."""
        layouts = [self._space.layout(holder, choices) for holder in self._batch]
        return bool(layouts) and all(len(x.dims[0] + model) == len(self._everyone) for x in layouts)

    def keeps_state_whole(self, choices: Choices) -> bool:
        """Whether pins let every other argument stay whole."""
        return all(_is_whole(self._space.layout(holder, choices)) for holder in self._state)

    def splits_state(self, choices: Choices) -> bool:
        """Whether sizes and pins let most of the other arguments' bytes be split."""
        whole = [x for x in self._state if _is_whole(self._space.layout(x, choices))]
        return 2 * sum(x.value.nbytes for x in whole) <= sum(x.value.nbytes for x in self._state)

    def model_axes(self) -> Iterator[Axes]:
        """Every way to give some of the axes to tensor parallelism."""
        graph, shape = self._space.analysis.graph, self._space.network.mesh.shape
        bundles = bundle_axes(graph, shape, MOST_BUNDLES)
        return (x for x in unions(bundles) if x != self._everyone and self._stage not in x)

    def pinned(self, pins: Mapping[Op, Pin]) -> Choices:
        """The best plan with these layouts of arguments and results."""
        masks = list(self._free)
        for op, pin in pins.items():
            node, options = self._space.nodes[op], self._space.options[op]
            layouts = (options.results or options.operands)[0]
            masks[node] = masks[node] & np.array([pin.allows(x.dims) for x in layouts])
            if not masks[node].any():
                raise InvalidValueError(
                    f"{pin.origin} is not among this plan's candidates, which keep to its own "
                    "pins and shard repeated layers alike: give it to plan_sharding as a pin"
                )
        return solve(self._restricted(masks)).choices

    def _in_stage(self, layout: Layout) -> Layout:
        """In a pipeline, a scheme is that of each stage's own devices."""
        if self._stage is None:
            return layout
        every = (*layout.dims, layout.partial)
        *dims, partial = (tuple(x for x in axes if x != self._stage) for axes in every)
        return Layout(tuple(dims), partial)

    def _is_spread(self, layout: Layout) -> bool:
        return len(layout.split_axes) == len(self._everyone)

    def _split_batch(self, model: Axes) -> _Masks:
        if model not in self._masks:
            data = tuple(axis for axis in self._everyone if axis not in model)
            blocks = {(), data, model, data + model, model + data, self._everyone}
            masks = self._narrow(
                self._free, self._space.choices, lambda x: blocks.issuperset((*x.dims, x.partial))
            )
            masks = self._narrow(masks, self._batch, lambda x: x.split_axes == data)
            masks = self._narrow(masks, self._batch, lambda x: any(x.dims[:1]))
            for dim in {dim for _, dim in self._by_row}:
                caches = (holder for holder, own in self._by_row if own == dim)
                masks = self._narrow(masks, caches, functools.partial(_has_rows, dim, data))
            masks = self._narrow(masks, self._weights, lambda x: set(x.split_axes) <= set(model))
            self._masks[model] = self._narrow(masks, self._weights, lambda x: x.split_axes == model)
        return self._masks[model]

    def _narrow(
        self, masks: _Masks, holders: Iterable[Holder], wanted: Callable[[Layout], bool]
    ) -> _Masks:
        """Allow only the choices that give these holders a wanted layout, wherever there is one."""
        masks, space = list(masks), self._space
        seen: set[tuple[int, int]] = set()
        by_graph: dict[object, np.ndarray] = {}
        for holder in holders:
            node, layouts = space.choices[holder]
            # A constant cannot be gathered, so it must stay free to suit its readers.
            if (node, id(layouts)) not in seen and holder.value not in space.analysis.constants:
                seen.add((node, id(layouts)))
                graph = space.routes[holder.value].graph
                if graph not in by_graph:
                    by_graph[graph] = np.array([wanted(self._in_stage(x)) for x in graph.layouts])
                narrowed = masks[node] & by_graph[graph][layouts]
                # Unless a choice that needs no partial value is left, no plan may remain.
                if (narrowed & (layouts < graph.reduced)).any():
                    masks[node] = narrowed
        return masks

    def _solve(self, masks: _Masks) -> Choices:
        """A scheme has its own idea of memory, so the limit plays no part."""
        unlimited = replace(self._restricted(masks), usages=(), limits=(None,))
        draft = Draft(solve(unlimited, effort=_EFFORT, draft=True).choices)
        draft.problem = unlimited
        return draft

    def _restricted(self, masks: _Masks) -> Problem:
        pairs = zip(masks, self._problem.costs, strict=True)
        costs = [np.where(mask, own, np.inf) for mask, own in pairs]
        return replace(self._problem, costs=costs)


def _weights(space: Space, leaves: Iterable[Op]) -> Iterator[Holder]:
    """The operands of matrix products that are made from these leaves alone."""
    found, rules = made_from(leaves, space.analysis), space.analysis.rules
    for value, root in space.trees.items():
        for _, holder in root.edges() if value in found else ():
            if holder.uses and rules[holder.uses[0].op].work is Work.MATMUL:
                yield holder


def _has_rows(dim: int, axes: Axes, layout: Layout) -> bool:
    return layout.dims[dim] == axes


def _is_whole(layout: Layout) -> bool:
    return not layout.split_axes


def _is_scanned(holder: Holder) -> bool:
    """Whether it is a stack of layers, which would otherwise be gathered before its loop."""
    return any(use.op.port and use.op.port.role is Role.SLICE for use in holder.uses)


def _spans_passes(holder: Holder) -> bool:
    """A recomputation is part of the backward pass, and hand-written code gathers once for both."""
    is_repeated = any(use.op.is_repeat for _, child in holder.edges() for use in child.uses)
    return not is_repeated and any(child.late for child in holder.children)
