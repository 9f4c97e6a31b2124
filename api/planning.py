"""`plan_sharding`: every step from a program to its plan."""

import dataclasses
import functools
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from torusplan.counts import search_counts
from torusplan.front_ends import load_source
from torusplan.pipeline_candidates import Candidates
from torusplan.pipelines import PipelineSearch
from torusplan.plan import Plan
from torusplan.planner.base.errors import InvalidTypeError, InvalidValueError
from torusplan.planner.base.files import FilePath
from torusplan.planner.base.units import parse_bytes
from torusplan.planner.base.validation import checked_count, checked_figure
from torusplan.planner.frontend.form import AS_WRITTEN, Form
from torusplan.planner.frontend.microbatches import Counts
from torusplan.planner.hardware.machine import Machine, MachineLike, as_machine
from torusplan.planner.hardware.mesh import DeviceMesh, as_device_mesh
from torusplan.planner.hardware.network import Network
from torusplan.planner.pipelining.choices import Pipeline, checked_request
from torusplan.planner.search.choose import HIDDEN_PRICES, Terms, conclude, fitted
from torusplan.planner.search.stage_meshes import has_islands
from torusplan.progress import progress_bar
from torusplan.remedies import Job, advising
from torusplan.restating import search_forms
from torusplan.reuse import Request, solve_once
from torusplan.runtime.devices import detect_machine, with_attached_memory
from torusplan.runtime.distributed.communicator import Communicator, peers_of
from torusplan.searching import Found, as_written, blaming_constraints, search_source
from torusplan.source import Call, Source, no_garbage_collection

_NOT_FOR_OTHER_PLANS = ("program", "args", "machine", "cache_dir", "comm")


def plan_sharding(
    program: Any,
    /,
    *args: Any,
    mesh: DeviceMesh | Mesh | AbstractMesh | MachineLike,
    machine: MachineLike | None = None,
    memory_limit: int | float | str | None = None,
    pins: Mapping[str, Any] | None = None,
    constraints: str = "keep",
    recompute: bool = False,
    offload: bool = False,
    pipeline: bool | Pipeline | None = None,
    names: Any = None,
    state_argnums: int | Sequence[int] | None = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    cost_model: str = "multiport",
    overlap: bool = True,
    while_trips: int = 10,
    tokens: int | None = None,
    time_limit: float | None = None,
    progress: bool | None = None,
    cache_dir: FilePath | None = None,
    comm: Communicator | None = None,
) -> Plan:
    """Choose how to shard a program over a mesh, for the least predicted time that fits.

    Args:
        program: A JAX function; or a node, or a list or dict of nodes.
        *args: The function's arguments: pytrees of arrays or `jax.ShapeDtypeStruct`s.
        mesh: The logical mesh. Given a `Machine`, its name or its file, the planner chooses one.
        machine: The hardware that the mesh stands for. By default it is the mesh's own, or else it
            is detected or assumed, as the report then says.
        memory_limit: Per device, in bytes or as text such as "80GiB". The default is what a
            program gets there: `Machine.device_usable_bytes`, or attached devices' `bytes_limit`.
        pins: Layouts to keep, by glob over leaf paths: `{"batch/*": P("data")}`. Results are
            under `out/`. A value may also be a tree of specs, such as another plan's.
        constraints: What becomes of the program's own `with_sharding_constraint`, `reshard` and
            inner `jit` shardings. "keep" holds the plan to them, and "ignore" drops them.
            "baseline" drops them, and reports the program's own layout as a baseline.
        recompute: Whether the planner chooses which values the backward pass computes again, in
            place of the program's own `jax.checkpoint`s.
        offload: Whether it may put such values, and arguments other than the batch, in host memory.
        pipeline: Whether it may run the layers inside `microbatched` in stages. By default it may
            on a machine of several slices or nodes. A `Pipeline` demands one, and fixes any of it.
        names: Names for parts of the arguments, each in place of the last key of its path: a dict
            such as `{"state/0": [v.path for v in variables]}`, or a tuple like the arguments.
        state_argnums: Arguments that come back, the i-th as result i, in the layout they went in
            with. By default the donated ones, or else the leading ones that match the results.
        donate_argnums: Arguments whose memory a call may reuse, deleting them.
        static_argnums: Arguments that are fixed when planning, as in `jax.jit`.
        static_argnames: The same, by name.
        kwargs: The function's keyword arguments.
        cost_model: "multiport" or "classic".
        overlap: Whether collectives may run beside independent compute. If not, times are added.
        while_trips: How many trips to price a `while_loop` at.
        tokens: How many tokens one step handles, so that the report can give tokens a second.
        time_limit: Seconds after which to return the best plan so far. Tracing and the baselines
            always finish. Without it, the budget counts work, so every run gives the same plan.
        progress: Whether to show a bar while solving. By default a long solve in a terminal or a
            notebook does.
        cache_dir: A folder that keeps plans, so that the same program and options are solved once.
        comm: The processes that all make this call. Process 0 solves, and sends the rest its plan.

    Returns:
        A plan, which is called like the function.

    Raises:
        InfeasibleError: No plan was found to fit the memory limit. It says what would fit.
        PlanError: An argument or option cannot be used.

    Example:
        `plan = plan_sharding(step, state, batch, mesh="tpu-v5p:4x4x4", donate_argnums=0)`
    """
    asked = {name: x for name, x in locals().items() if name not in _NOT_FOR_OTHER_PLANS}
    _check_options(while_trips, constraints, overlap=overlap, recompute=recompute, offload=offload)
    tokens = None if tokens is None else checked_count(tokens, "tokens")
    deadline = None if time_limit is None else _deadline(time_limit)
    chooses_mesh = isinstance(mesh, Machine | str | os.PathLike)
    mesh, machine_note = _resolve_mesh(mesh, machine, bool(pins), comm)
    usable_bytes = Network(mesh, cost_model).machine.device_usable_bytes
    limit_bytes = usable_bytes if memory_limit is None else parse_bytes(memory_limit)

    request = checked_request(has_islands(mesh.priced_machine) if pipeline is None else pipeline)

    argnums = (state_argnums, donate_argnums, static_argnums, static_argnames)
    call = Call(args, kwargs, *argnums, constraints=constraints, tokens=tokens, names=names)
    call = dataclasses.replace(call, recompute=recompute, offload=offload)

    def load(
        mesh: DeviceMesh, counts: Counts = (), form: Form = AS_WRITTEN, may_move: bool = False
    ) -> Source:
        chosen = dataclasses.replace(call, microbatches=counts, form=form.to_data())
        return load_source(program, chosen, mesh, while_trips, pins, may_move)

    source = load(mesh, may_move=chooses_mesh)
    premises = [machine_note]
    if constraints == "baseline" and as_written(source, source.mesh) is None:
        premises.append("The program has no layout of its own to report as a baseline.")

    def search(terms: Terms, source: Source, keeps_mesh: bool) -> Found:
        own, chooses = Network(source.mesh, cost_model), chooses_mesh and not keeps_mesh
        with blaming_constraints(source, own, terms, chooses):
            read, best = search_source(source, own, terms, chooses)
            return read, fitted(best, terms)

    def with_any_counts(terms: Terms, first: Source) -> Found:
        in_its_form = functools.partial(load, form=first.form)
        return search_counts(first, in_its_form, functools.partial(search, terms), terms)

    def solve() -> Plan:
        given = mesh.priced_machine if chooses_mesh else mesh
        job = Job(plan_sharding, program, args, asked).but(mesh=given)
        with (
            advising(job, deadline),
            no_garbage_collection(),
            progress_bar(progress) as on_progress,
        ):
            prices = HIDDEN_PRICES if overlap else ()
            terms = Terms(limit_bytes, prices, deadline, on_progress, time_limit)
            whole = functools.partial(with_any_counts, terms)
            on_its_mesh = functools.partial(search, terms, keeps_mesh=True)
            plain = functools.partial(search_forms, source, whole, on_its_mesh, terms)
            if request is not False:
                wanted = Pipeline() if request is True else request
                candidates = Candidates(source, wanted, load, chooses_mesh, cost_model)
                ways = PipelineSearch(candidates, on_its_mesh, terms)
                found = ways.best_of_all(plain) if request is True else ways.best_pipelined()
                return Plan(*found, premises)
            read, best = plain()
            return Plan(read, conclude(best, terms), premises)

    options = {
        "chooses_mesh": chooses_mesh,
        "limit_bytes": limit_bytes,
        "cost_model": cost_model,
        "overlap": overlap,
        "time_limit": time_limit,
        **({"pipeline": request} if request else {}),
    }
    return solve_once(Request(source, source.mesh, options, load), solve, cache_dir, comm)


def _deadline(time_limit: float) -> float:
    return time.monotonic() + checked_figure(time_limit, "time_limit")


def _check_options(while_trips: int, constraints: str, **switches: bool) -> None:
    if constraints not in ("keep", "ignore", "baseline"):
        raise InvalidValueError(
            f'constraints must be "keep", "ignore" or "baseline", got {constraints!r:.100}'
        )
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise InvalidTypeError(f"{name} must be True or False, got {value!r:.100}")
    if type(while_trips) is not int or while_trips < 1:
        raise InvalidValueError(f"while_trips must be a whole number from 1, got {while_trips!r}")


def _resolve_mesh(
    mesh: Any, machine: MachineLike | None, pinned: bool, comm: Communicator | None
) -> tuple[DeviceMesh, str]:
    """A mesh that knows its machine, and a sentence on where that came from."""
    if isinstance(mesh, Machine | str | os.PathLike):
        if pinned:
            raise InvalidValueError(
                "pins name mesh axes, so they need a fixed mesh: pass mesh=DeviceMesh(shape, "
                f"names, machine={as_machine(mesh).name!r})"
            )
        mesh = DeviceMesh.from_machine(mesh)
    fixed = as_device_mesh(mesh)
    if machine is not None:
        machine = as_machine(machine)
        own = fixed.machine or machine
        # A plan's mesh may carry what its devices gave a program, and is still the same machine.
        if dataclasses.replace(own, usable_bytes=machine.usable_bytes) != machine:
            raise InvalidValueError(
                f"the mesh stands for {own}, but machine= is {machine}: name the machine once"
            )
        fixed = fixed.with_machine(machine)
    found, note = detect_machine(fixed)
    named, peers = fixed.machine is not None, None if comm is None else peers_of(comm)
    found, memory = with_attached_memory(fixed.with_machine(found), named, peers)
    return fixed.with_machine(found), note + memory
