"""The two ways to state a program, each ending in the same graph."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax

from torusplan.planner.base.errors import InvalidTypeError, InvalidValueError, MismatchError
from torusplan.planner.base.first_release import as_first_release
from torusplan.planner.base.validation import checked_argnums
from torusplan.planner.frontend.build import build_graph
from torusplan.planner.frontend.calls import trace_call
from torusplan.planner.frontend.constraints import (
    pinned,
    pinned_on_host,
    read_pin,
    read_pins,
    tie_state,
    with_default_pins,
)
from torusplan.planner.frontend.form import Form
from torusplan.planner.frontend.leaf_names import LeafNames, read_names, renamed, result_paths
from torusplan.planner.frontend.loader import Label
from torusplan.planner.frontend.microbatches import Choice, Counts, choosing, open_calls
from torusplan.planner.frontend.own_layout import OwnSpecs, own_specs
from torusplan.planner.frontend.state import argument_paths, donated_by_jit, state_ties
from torusplan.planner.frontend.tracing import Traced, argument_keys, leaf_keys, trace
from torusplan.planner.frontend.user_sharding import mesh_that_suits
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.ir.operations import Op, Pin, Value
from torusplan.planner.keeping.schedule import Schedule
from torusplan.planner.nodes.node import Node
from torusplan.planner.nodes.to_function import lower
from torusplan.planner.nodes.variables import Variable
from torusplan.planner.pipelining.preparing import prepared
from torusplan.planner.pipelining.staging import staged
from torusplan.source import Call, Source, no_garbage_collection


def load_source(
    program: Any,
    call: Call,
    mesh: DeviceMesh,
    while_trips: int,
    pins: Mapping[str, Any] | None,
    may_move: bool = False,
) -> Source:
    """Load a function or nodes for a mesh, and apply the pins.

    With `may_move`, a program whose own mesh cannot be made from `mesh` is loaded for that one.
    """
    with no_garbage_collection():
        if callable(program):
            source = load_function(program, call, mesh, while_trips, may_move)
        else:
            source = load_nodes(program, call, mesh, while_trips)
        pins = {} if pins is None else pins
        given = list(read_pins(source.graph, pins, mesh))
        if hosted := [x for x in pinned_on_host(source.graph, pins) if x not in call.on_host]:
            call = replace(call, on_host=(*call.on_host, *hosted))
            return load_source(program, call, mesh, while_trips, pins, may_move)
        source = source.repinned(with_default_pins(pinned(source.graph, given, mesh)))
        source = with_saved_schedule(source, call.keeping)
    for warning in source.graph.warnings:
        warnings.warn(warning, stacklevel=3)
    return source


def with_saved_schedule(source: Source, keeping: Mapping[str, Any] | None) -> Source:
    """A schedule numbers the ops of one program, so any other is left as it is, to be refused."""
    if keeping is None or keeping["of"] != source.listing.digest:
        return source
    return source.scheduled(Schedule.from_data(keeping["schedule"]))


def as_saved(source: Source, digest: str, load: Callable[[], Source]) -> Source:
    """The program as the first release read it, if only that reading has a saved plan's digest."""
    if source.listing.digest == digest:
        return source
    with as_first_release(True), warnings.catch_warnings(action="ignore"):
        older = load()
        if older.listing.digest != digest:
            return source
    warnings.warn(
        "this plan was made without the function's out_shardings or its own donation, with its "
        "compute_on calls unsplit, or with an earlier form of its kernels, constants or rolls, "
        "and it runs as it was saved: plan again to have those",
        stacklevel=3,
    )
    return older


def load_function(
    function: Callable[..., Any], call: Call, mesh: DeviceMesh, while_trips: int, may_move: bool
) -> Source:
    """Trace a JAX function, and tie its state."""
    count, names = len(call.args), call.static_argnames
    names = [names] if isinstance(names, str) else list(names)
    static = checked_argnums("static_argnums", call.static_argnums, count)
    donated = checked_argnums("donate_argnums", call.donate_argnums, count)
    state = call.state_argnums
    state = None if state is None else checked_argnums("state_argnums", state, count)
    any_axes = call.constraints == "ignore" or call.own_specs is not None
    kwargs, leaf_names = call.kwargs or {}, _leaf_names(function, call)
    with choosing(Choice(tuple(call.microbatches))):
        traced = trace_call(
            function, call.args, kwargs, mesh, (*static, *names), any_axes, leaf_names
        )
    traced = replace(traced, on_host=tuple(dict.fromkeys((*traced.on_host, *call.on_host))))
    settings = {
        "state_argnums": state,
        "donate_argnums": donated,
        "static_argnums": static,
        "static_argnames": names,
        **_reading(call, while_trips, traced),
    }
    if depths := max((x.depth + 1 for x in open_calls(traced.jaxpr)), default=0):
        settings["microbatches"] = [*call.microbatches, *[1] * depths][:depths]
    specs: OwnSpecs = {}
    if call.constraints != "ignore":
        specs = call.own_specs or own_specs(traced, (call.args, kwargs))
    if call.constraints == "baseline":
        settings["own_specs"] = specs
    given_up = [*donated, *([] if traced.is_first_release else donated_by_jit(traced))]
    numbers = tuple(dict.fromkeys(x for x in given_up if isinstance(x, int)))
    ties = state_ties(traced, state, donated)
    if numbers != donated:
        more, taken = state_ties(traced, state, numbers), set(ties.values())
        ties |= {x: y for x, y in more.items() if x not in ties and y not in taken}
    unnamed: dict[str, str] = {}
    if leaf_names is not None:
        settings["leaf_names"] = leaf_names
        traced, unnamed = _with_named_results(traced, call, ties, leaf_names)
        ties = {x: traced.result_paths.get(y, y) for x, y in ties.items()}

    def read(mesh: DeviceMesh, keeps_constraints: bool, form: Form) -> Source:
        with as_first_release(traced.is_first_release):
            graph = build_graph(traced, mesh, while_trips, {}, keeps_constraints, form)
        tie_state(graph, ties, (path for x in given_up for path in argument_paths(traced, x)))
        graph = replace(graph, unnamed=unnamed)
        graph = staged(prepared(graph, form.stages)) if form.stages else graph
        figures = (traced, graph, mesh, read, ties, _with_form(settings, form), numbers)
        return Source(*figures, given_specs=specs, recount=functools.partial(recount, form))

    def recount(form: Form, mesh: DeviceMesh, counts: Counts) -> Source:
        other = replace(call, microbatches=counts, form=form.to_data())
        with traced.setting():
            return load_function(function, other, mesh, while_trips, False)

    keeps = call.constraints == "keep"
    mesh = mesh_that_suits(traced.jaxpr, mesh, keeps) if may_move else mesh
    return read(mesh, keeps, Form.from_data(call.form))


def load_nodes(outputs: Any, call: Call, mesh: DeviceMesh, while_trips: int) -> Source:
    """Trace a graph of nodes, and pin what it pins."""
    if not any(isinstance(leaf, Node) for leaf in jax.tree.leaves(outputs)):
        raise InvalidTypeError(
            "plan_sharding takes a function and its arguments, or a node, or a list or dict of "
            f"nodes, but got {outputs!r:.100}"
        )
    if call.names is not None:
        raise InvalidValueError(
            "names is for a function's arguments: name a node with ops.variable(..., name=...)"
        )
    argnums = (call.donate_argnums, call.static_argnums, call.static_argnames)
    if (
        call.args
        or call.kwargs is not None
        or call.state_argnums is not None
        or argnums != ((),) * 3
    ):
        raise InvalidValueError(
            "a graph of nodes takes no arguments and no argnums when it is planned: feed its "
            "variables by name when you call the plan, as in plan(x=...)"
        )
    lowering = lower(outputs)
    variables = lowering.variables
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in variables]
    traced = trace(lowering.function, types, {}, mesh, names=[x.name for x in variables])
    traced = replace(traced, on_host=tuple(call.on_host))
    ties, settings = _ties_by_name(traced), _reading(call, while_trips, traced)

    def read(mesh: DeviceMesh, keeps_constraints: bool, form: Form) -> Source:
        def pin_of(node: Node) -> Callable[[], Pin] | None:
            origin = f"the pin on {node}"
            pin = functools.partial(read_pin, node.sharding, node.shape, mesh, origin)
            return None if node.sharding is None else pin

        labels = {
            label: Label(node.source, None if isinstance(node, Variable) else pin_of(node))
            for label, node in lowering.nodes.items()
        }
        graph = build_graph(traced, mesh, while_trips, labels, keeps_constraints, form)
        tie_state(graph, ties, ())
        stated = {graph.arguments[x.name]: pin for x in variables if (pin := pin_of(x))}
        graph = replace(graph, stated=(*graph.stated, *(op.tensor for op in stated)))
        kept = {op: pin() for op, pin in stated.items() if keeps_constraints}
        graph = pinned(graph, kept.items(), mesh)
        nodes: dict[Node, Value | Op] = {lowering.nodes[x]: v for x, v in graph.labelled.items()}
        for node, op in zip(jax.tree.leaves(outputs), graph.results.values(), strict=True):
            if not isinstance(node, Variable):
                nodes[node] = op
        own_pins = {op: graph.pins[op] for op in kept}
        figures = (traced, graph, mesh, read, ties, _with_form(settings, form))
        return Source(*figures, (), variables, nodes, own_pins)

    return read(mesh, call.constraints == "keep", Form.from_data(call.form))


def _with_form(settings: Mapping[str, Any], form: Form) -> Mapping[str, Any]:
    return {**settings, "form": form.to_data()} if any(form) else settings


def _leaf_names(function: Callable[..., Any], call: Call) -> LeafNames | None:
    if call.names is None and call.leaf_names is None:
        return None
    keys = leaf_keys(function, call.args, call.kwargs or {})
    if call.leaf_names is None:
        return read_names(call.names, keys, argument_keys(function, len(call.args)))
    if list(map(len, keys)) != list(map(len, call.leaf_names)):
        raise MismatchError(
            "the plan's names are for arguments that were nested otherwise: pass the arguments in "
            "the form that they were planned in"
        )
    return call.leaf_names


def _with_named_results(
    traced: Traced, call: Call, ties: Mapping[str, str], names: LeafNames
) -> tuple[Traced, dict[str, str]]:
    """The trace with its state named alike going in and coming out, and the paths it replaces."""
    arguments = traced.arguments
    paths = result_paths(traced.results, ties, dict(zip(arguments.paths, names, strict=True)))
    plain = map("/".join, leaf_keys(traced.function, call.args, call.kwargs or {}))
    pairs = zip(arguments.paths, plain, strict=True)
    unnamed = {new: old for new, old in pairs if new != old and new in arguments.leaves}
    unnamed |= {new: old for old, new in paths.items()}
    return replace(traced, results=renamed(traced.results, paths), result_paths=paths), unnamed


def _reading(call: Call, while_trips: int, traced: Traced) -> dict[str, Any]:
    """The settings that both front ends have. Those at their defaults are left out."""
    settings = {
        "constraints": call.constraints != "keep" and call.constraints,
        "tokens": call.tokens,
        "recompute": call.recompute,
        "offload": call.offload,
        "on_host": list(traced.on_host),
    }
    return {"while_trips": while_trips, **{name: x for name, x in settings.items() if x}}


def _ties_by_name(traced: Traced) -> dict[str, str]:
    """A variable is state if just one output has its type and a path that ends in its name.

    A first part of the name may be left out: `out/0/params/w` continues `state/params/w`.
    """
    by_ending: dict[str, list[str]] = {}
    for path in traced.results.leaves:
        keys = path.split("/")[1:]
        for start in range(len(keys)):
            by_ending.setdefault("/".join(keys[start:]), []).append(path)
    ties: dict[str, str] = {}
    for name, leaf in traced.arguments.leaves.items():
        paths = by_ending.get(name) or by_ending.get(name.partition("/")[2], [])
        types = [traced.results.leaves[path] for path in paths]
        same_type = [(x.shape, x.dtype) for x in types] == [(leaf.shape, leaf.dtype)]
        if same_type and paths[0] not in ties.values():
            ties[name] = paths[0]
    return ties
