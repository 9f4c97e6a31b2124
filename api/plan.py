"""The plan that users hold: its layouts and predictions, and the means to run and check it."""

import functools
import gzip
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import networkx as nx

from torusplan.plan_exports import Exports
from torusplan.planner.base.errors import InvalidTypeError, MismatchError
from torusplan.planner.base.files import FilePath, as_path, write_whole
from torusplan.planner.base.units import format_bytes, format_seconds, parse_bytes
from torusplan.planner.base.validation import checked_count
from torusplan.planner.hardware.compiler_options import CompilerOptions
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.hardware.spec import ShardingSpec
from torusplan.planner.nodes.node import Node
from torusplan.planner.pipelining.choices import Pipeline
from torusplan.planner.program.estimate import Cost
from torusplan.planner.program.fingerprint import plan_fingerprint
from torusplan.planner.program.planned import Planned, SolverSummary
from torusplan.planner.search.choose import HIDDEN_PRICES, Terms, conclude
from torusplan.planner.search.rivals import Comparer
from torusplan.reports import tables
from torusplan.reports.contrast import contrasted
from torusplan.reports.differences import Diff
from torusplan.reports.explain import answer
from torusplan.reports.explanation import Explanation
from torusplan.reports.own_shardings import constraints_of, own_baseline
from torusplan.reports.pictures import Pictures, pictures_of
from torusplan.reports.pipeline_figures import pipelining_of
from torusplan.reports.report import Report
from torusplan.reports.summarise import figures, summarise
from torusplan.reports.summary import Baseline, Constraints, Keeping, Serving, Summary, TradeOff
from torusplan.reports.trade_offs import trade_offs
from torusplan.runner import Runner
from torusplan.runtime.checks.audit import Audit, audit
from torusplan.runtime.checks.hlo_work import rates_of
from torusplan.runtime.checks.room import Room
from torusplan.runtime.checks.verify import Verification
from torusplan.runtime.executable import Executable
from torusplan.runtime.measure.profile import Profile
from torusplan.saved import saving
from torusplan.searching import search_source
from torusplan.source import Source, no_garbage_collection, with_pins

if TYPE_CHECKING:
    import pandas as pd


class Plan(Exports):
    """A sharded program, made by `plan_sharding`. Call it as you would the function.

    A plan of nodes is called with its variables by name; those left out use their own data.
    """

    def __init__(
        self,
        source: Source,
        planned: Planned,
        premises: Sequence[str],
        saved: Summary | None = None,
        serving: Serving | None = None,
    ) -> None:
        self._source, self._planned, self._premises = source, planned, premises
        self._comparer, self._saved = Comparer(planned), saved
        self._serving = saved.serving if saved else serving
        self._known_baselines = saved.baselines if saved else ()
        program, mesh = planned.program, self.mesh
        self._fingerprint = functools.cache(lambda: plan_fingerprint(source.listing, program, mesh))
        parts = source.traced, source.graph, program, mesh, source.donate_argnums
        self._executable = Executable(*parts, self._fingerprint, planned.overlap)
        self._runner = Runner(source, self._executable)

    @property
    def fingerprint(self) -> str:
        """A hash of the ops, constants, mesh, layouts and collectives; not of files or lines."""
        return self._fingerprint()

    @property
    def mesh(self) -> DeviceMesh:
        """The logical mesh, with the machine that it was priced on."""
        return self._planned.network.mesh

    @property
    def cost(self) -> Cost:
        """Predicted time and memory for one call, per device."""
        return self._planned.cost

    @property
    def mfu(self) -> float | None:
        """The predicted share of the peak FLOP rate that matrix products use; None without any.

        Work that is replicated or recomputed counts once.
        """
        return figures(self.cost, self._planned).mfu

    @property
    def pipeline(self) -> Pipeline | None:
        """The stages that its layers run in, or None if it is not pipelined."""
        return self._planned.pipeline

    @property
    def memory_limit(self) -> int:
        """The bytes per device that the plan was made to fit."""
        return self._planned.limit_bytes

    @property
    def solver(self) -> SolverSummary:
        """How near the best candidate its predicted step is proven to be, and which those are."""
        return self._planned.solver

    @property
    def compiler_options(self) -> CompilerOptions:
        """The options that the predictions assume of the chip's compiler, as a dict for `jax.jit`.

        The plan applies them itself, unless it is called inside another `jit`. The dict's
        `environment` is the `XLA_FLAGS` or `LIBTPU_INIT_ARGS` line that sets them at start-up.
        """
        return self._planned.compiler_options

    @property
    def in_specs(self) -> tuple[Any, ...]:
        """A `PartitionSpec` for each leaf of the positional arguments; None for static ones."""
        return self._like_arguments(self._executable.in_specs)

    @property
    def out_specs(self) -> Any:
        """A `PartitionSpec` for each leaf of the results."""
        return self._source.traced.results.rebuild(self._executable.out_specs, keep_static=False)

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """`in_specs` as `NamedSharding`s on the plan's devices, or in their hosts' memory."""
        return self._like_arguments(self._executable.placer.shardings)

    @property
    def out_shardings(self) -> Any:
        """`out_specs` as `NamedSharding`s on the plan's devices, or in their hosts' memory."""
        shardings = self._executable.out_shardings(self._executable.jax_mesh)
        return self._source.traced.results.rebuild(shardings, keep_static=False)

    @cached_property
    def graph(self) -> nx.MultiDiGraph:
        """A node per op with its chosen `spec`, and an edge per operand."""
        return tables.annotated_graph(self._planned)

    @property
    def collectives(self) -> "pd.DataFrame":
        """A row per collective, in running order, with its predicted times."""
        return tables.collectives_frame(self._planned)

    @property
    def ops(self) -> "pd.DataFrame":
        """A row per op that runs, in running order, with its layouts and predicted time."""
        return tables.ops_frame(self._planned)

    @property
    def tensors(self) -> "pd.DataFrame":
        """A row per argument and result leaf, with its layout and size."""
        return tables.tensors_frame(self._planned)

    @property
    def alternatives(self) -> "pd.DataFrame":
        """A row per mesh that was solved: the plan's own, then the others, the fastest first."""
        return tables.alternatives_frame(self._planned)

    def spec(self, tensor: Node | str) -> ShardingSpec:
        """The chosen sharding of a node, or of the argument or result leaf at a path."""
        layout = self._planned.program.layout(*self._source.find(tensor))
        return tables.sharding_spec(layout, self.mesh)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on the devices. The first call compiles; no later one does."""
        return self._runner.call(args, kwargs)

    def stablehlo(self) -> str:
        """The program with its shardings and collectives, as text. It needs no devices."""
        return self._executable.stablehlo()

    def lower(self, devices: Iterable[Any] | None = None) -> jax.stages.Lowered:
        """The program, lowered for `devices`; by default for those that it runs on."""
        return self._executable.lower(devices)

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Run the plan and the unsharded function on the same arguments, consuming none.

        Raises:
            PlanError: A result differs.
        """
        return self._runner.verify(args, kwargs)

    def profile(self, /, *args: Any, steps: int = 10, **kwargs: Any) -> Profile:
        """Measure `steps` calls and the copies to and from the host, consuming no argument."""
        return self._runner.profile(args, kwargs, steps, self._planned)

    def audit(self, devices: Iterable[Any] | None = None, *, check: bool = True) -> Audit:
        """Compare the planned collectives, memory and overlap with the compiled program's.

        Args:
            devices: Those to compile for; by default those that the plan runs on.
            check: Raise a `PlanError` if the collectives differ, or if the compiled program needs
                more than `memory_limit` or the host's memory, rather than only say so.
        """
        devices = None if devices is None else list(devices)
        compiled = self._executable.compiled if devices is None else self.lower(devices).compile()
        planned = self._planned.collectives, self.cost.peak_bytes, self.mesh.shape
        host_limit_bytes = self._planned.network.machine.device_host_bytes
        room = Room(self.memory_limit, host_limit_bytes, self.cost.host_bytes)
        timing = rates_of(self._planned), self.mesh.names
        outcome = audit(*planned, compiled, lambda: self.lower(devices), room, *timing)
        if check and not outcome.ok:
            raise MismatchError(str(outcome))
        return outcome

    def save(self, path: FilePath) -> None:
        """Write the plan as JSON, atomically, for `load_plan`; gzipped if `path` ends in `.gz`.

        The file has the baselines, unless pricing them takes longer than the plan's `time_limit`.
        """
        zipped = as_path(path).suffix == ".gz"
        with no_garbage_collection():
            summary = self._summary(self._planned.time_limit_seconds or math.inf)
            content = saving.to_bytes(self._source, self._planned, self._premises, summary)
        write_whole(path, gzip.compress(content, 6, mtime=0) if zipped else content)

    def baselines(self, specs: Mapping[str, Any] | None = None) -> "pd.DataFrame":
        """This plan beside data parallelism, FSDP and the best FSDP with tensor parallelism.

        All are predicted by the same model on the same mesh. Under `constraints="baseline"`, the
        program's own layout is one more, on its own mesh. None of them is pipelined.

        Args:
            specs: Layouts of your own to add as a row, in the form of `pins`. That row keeps any
                pipeline that the plan has.
        """
        planned = self._planned
        rows = [Baseline("this plan", figures(self.cost, planned)), *self._baselines()]
        if specs is not None:
            rows.append(
                Baseline("your specs", figures(self._comparer.unhurried.with_specs(specs), planned))
            )
        return tables.baselines_frame(rows)

    def report(self) -> Report:
        """A summary for people to read: a string, which can also become HTML or JSON.

        The first call prices the baselines, which can take as long as planning with no limit.
        """
        return Report(self._summary())

    def explain(self, path: str | Node, *, max_layouts: int | None = None) -> Explanation:
        """Why a tensor has its layout, and what others would cost, as a string like `report`'s.

        Args:
            path: An argument or result leaf, a glob over alike ones, or a node. "pipeline" asks
                why the plan is pipelined or is not, unless an argument has that name.
            max_layouts: How many others to solve the plan again for; by default 3 to 8, fewer
                for a longer program.
        """
        most = None if max_layouts is None else checked_count(max_layouts, "max_layouts")
        names = {x.partition("/")[0] for x in self._source.graph.leaves}
        if isinstance(path, str) and path == "pipeline" and path not in names:
            return Explanation.of_pipeline(pipelining_of(self._planned))
        with no_garbage_collection():
            return Explanation(
                answer(path, most, self._source, self._planned, self._comparer.unhurried)
            )

    def what_if(
        self,
        pins: Mapping[str, Any] | None = None,
        *,
        memory_limit: int | float | str | None = None,
    ) -> "Plan":
        """A new plan on the same mesh, with more pins or another memory limit.

        A pin replaces any that `pins=` gave the same leaf. The function is not traced again, so
        the count of microbatches stays, and so does any pipeline. What to recompute and offload is
        chosen again.

        Raises:
            InfeasibleError: No plan was found to fit.
        """
        source, comparer = self._source, self._comparer.unhurried
        limit_bytes = self.memory_limit if memory_limit is None else parse_bytes(memory_limit)
        if pins is not None:
            source = with_pins(source, pins, self.mesh)
            comparer = Comparer(self._planned, source.graph)
        with no_garbage_collection():
            if any(source.freedom):
                terms = Terms(limit_bytes, HIDDEN_PRICES if self._planned.overlaps else ())
                source, best = search_source(source, self._planned.network, terms, False)
                return Plan(source, conclude(best, terms), self._premises)
            return Plan(source, comparer.within(limit_bytes), self._premises)

    def diff(self, other: "Plan") -> Diff:
        """What changes from this plan to `other`, as a string like `report`'s."""
        if not isinstance(other, Plan):
            raise InvalidTypeError(
                f"diff takes another plan, got {other!r:.100}; load_plan opens a saved one"
            )
        return Diff(self._without_baselines, other._without_baselines)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __repr__(self) -> str:
        cost = self.cost
        return (
            f"<Plan on {self.mesh}: predicted {format_seconds(cost.step_seconds)} a step and "
            f"{format_bytes(cost.peak_bytes)} per device>"
        )

    @cached_property
    def _without_baselines(self) -> Summary:
        with no_garbage_collection():
            analysis = self._comparer.analysis
            summary = summarise(
                self._source, self._planned, analysis, self._premises, self.fingerprint
            )
        return replace(summary, serving=self._serving)

    def _summary(self, seconds: float = math.inf) -> Summary:
        summary, baselines = self._without_baselines, self._baselines(seconds)
        frontier = self._frontier if baselines else ()
        return replace(
            summary,
            baselines=baselines,
            constraints=self._constraints,
            frontier=frontier,
            pictures=self._pictures,
        )

    @cached_property
    def _pictures(self) -> Pictures:
        with no_garbage_collection():
            return pictures_of(self._planned)

    @cached_property
    def _frontier(self) -> tuple[TradeOff, ...]:
        if self._saved and self._saved.baselines:
            return self._saved.frontier
        with no_garbage_collection():
            return trade_offs(self._source, self._planned, self._comparer.analysis)

    @cached_property
    def _constraints(self) -> Constraints | None:
        with no_garbage_collection():
            known = self._saved and self._saved.constraints
            return known or constraints_of(self._source, self._planned)

    def _baselines(self, seconds: float = math.inf) -> tuple[Baseline, ...]:
        if not self._known_baselines:
            with no_garbage_collection():
                schemes = contrasted(self._source, self._planned, self._comparer, seconds)
                own = own_baseline(self._source, self._planned) if schemes else []
            self._known_baselines = (*own, *schemes)
        return self._known_baselines

    def _keeping(self) -> Keeping | None:
        return self._without_baselines.keeping

    def _like_arguments(self, leaves: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(self._source.traced.arguments.rebuild(leaves, keep_static=False)[0])
