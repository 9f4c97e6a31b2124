"""Chooses whether to pipeline, and how. The most promising pipelines each get their own search."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torusplan.planner.base.errors import InfeasibleError, InvalidValueError
from torusplan.planner.base.layout import real_axes
from torusplan.planner.base.units import format_bytes, format_seconds
from torusplan.planner.frontend.form import AS_WRITTEN, Form
from torusplan.planner.frontend.microbatches import Counts, open_calls
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.hardware.network import Network
from torusplan.planner.hardware.placement import divisors
from torusplan.planner.ir.operations import ShardMap
from torusplan.planner.ir.stages import Stages, Timetable
from torusplan.planner.pipelining.choices import Pipeline, Trial, Verdict, described
from torusplan.planner.pipelining.layers import microbatch_loop
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.preparing import prepared
from torusplan.planner.pipelining.staging import staged
from torusplan.planner.program.planned import Alternative, Planned
from torusplan.planner.search.choose import Terms, conclude
from torusplan.planner.search.headroom import wary_seconds
from torusplan.planner.search.plainest import NEAR
from torusplan.planner.search.promising import Losses
from torusplan.planner.search.stage_guesses import Guess, Guesser
from torusplan.planner.search.stage_meshes import on_machine, on_mesh
from torusplan.restating import search_forms
from torusplan.searching import Found, kept_constraints
from torusplan.source import Source

NO_PIPELINE = "no pipeline"

_NOTABLE_LOSS = 0.05  # Of the step. Few pipelines have a smaller bubble.
_NEAR_SHARE = 0.1  # What is within this share of the best, or of the memory limit, may yet win.
_SOLVED_OPS = 6000  # The ops of all the pipelines that are solved. A third axis counts fourfold.
_MOST_SOLVED = 3
_MOST_LISTED = 5
_ANY_STAGES = Stages(size=2, axis=-1)
_BY_ESTIMATE = "the bound is for this pipeline and mesh, of the few that a rough estimate favoured"


@dataclass(frozen=True)
class PipelineSearch:
    """All that stays the same while pipelines are compared.

    Attributes:
        first: The program as it was first loaded.
        wanted: What the user fixed. With None, the plan need not be pipelined at all.
        load: Loads the program for a mesh, with counts of microbatches, in a form.
        solve: Gives the plan that fits on a source's own mesh, or raises.
    """

    first: Source
    wanted: Pipeline | None
    load: Callable[[DeviceMesh, Counts, Form], Source]
    solve: Callable[[Source], Found]
    chooses_mesh: bool
    cost_model: str
    terms: Terms

    def search(self, unpipelined: Callable[[], Found]) -> Found:
        """The best plan found, concluded, with the `Verdict` on its pipeline.

        Raises:
            InfeasibleError: No plan was found to fit.
            InvalidValueError: The pipeline that is `wanted` cannot be made.
        """
        if self.wanted is not None:
            return self._as_wanted()
        try:
            plain = unpipelined()
        except InfeasibleError as error:
            return self._in_place_of(error)
        try:
            self._check_worthwhile(plain[1])
            guesses = self._guesses(plain[0])
            found, trials, _ = self._best_of(guesses, plain[0], plain[1].cost.step_seconds)
        except ObstacleError as obstacle:
            return _with_verdict(self._concluded(plain), str(obstacle), [])
        if found is None or _is_near(plain[1], found[1]):
            plain = self._concluded(plain)
        own = Trial(NO_PIPELINE, plain[1].cost.step_seconds, True)
        if found and wary_seconds(found[1]) * (1 + NEAR) < wary_seconds(plain[1]):
            times = (format_seconds(x[1].cost.step_seconds) for x in (found, plain))
            reason = "that is predicted to take {}, against {} with no pipeline".format(*times)
            return _with_verdict(found, reason, [trials[0], own, *trials[1:]], plain[1])
        return _with_verdict(plain, _why_not(trials[0], own), [own, *trials], found and found[1])

    def _concluded(self, found: Found) -> Found:
        return found[0], conclude(found[1], self.terms)

    def _as_wanted(self) -> Found:
        try:
            found, trials, refusal = self._best_of(self._guesses(self.first), self.first, None)
        except ObstacleError as obstacle:
            raise InvalidValueError(
                f"the program cannot be pipelined as asked, because {obstacle}. With "
                "pipeline=True it is planned without a pipeline where none is possible"
            ) from None
        if found is None:
            assert refusal
            raise _unproven(refusal, f"That is with the pipeline of {trials[0].name}.")
        return _with_verdict(found, "pipeline= asks for it", trials)

    def _in_place_of(self, error: InfeasibleError) -> Found:
        try:
            found, trials, _ = self._best_of(self._guesses(self.first), self.first, math.inf)
        except ObstacleError:
            raise error from None
        if found is None:
            how = "was found" if trials[0].is_solved else "is estimated"
            raise _unproven(error, f"That is with no pipeline. None {how} to fit either.") from None
        limit = format_bytes(self.terms.limit_bytes)
        own = Trial(NO_PIPELINE, None, True)
        reason = f"no plan without a pipeline was found to fit {limit}"
        return _with_verdict(found, reason, [trials[0], own, *trials[1:]])

    def _check_worthwhile(self, plain: Planned) -> None:
        """Before the program is traced again, which would slow every plan."""
        if not self._open_counts():
            microbatch_loop(self.first.graph.root)
        cost, computes = plain.cost, plain.program.computes()
        lost = Losses(plain).seconds + cost.exposed_transfer_seconds
        lost += sum(x.seconds * x.op.region.count for x in computes if x.op.is_repeat)
        if lost <= _NOTABLE_LOSS * cost.step_seconds:
            raise ObstacleError(
                f"waiting and repeated work take only {lost / (cost.step_seconds or 1):.1%} of the "
                "predicted step, which is too little to pay for a bubble"
            )

    def _open_counts(self) -> list[int]:
        """Those above 1 that the plan may choose from."""
        calls = [x for x in open_calls(self.first.traced.jaxpr) if not (x.depth or x.axis)]
        return divisors(math.gcd(*(x.rows for x in calls)))[1:] if calls else []

    def _counts(self, like: Source, count: int) -> Counts:
        """Those inside a microbatch shrink with it."""
        counts = like.settings.get("microbatches", [])
        if not self._open_counts():
            return tuple(counts)
        return count, *(max(1, x * counts[0] // count) for x in counts[1:])

    def _guesses(self, like: Source) -> list[Guess]:
        """Those that are as wanted, the most promising first."""
        if self.terms.expired and self.wanted is None:
            raise ObstacleError("no time was left to look for one")
        source, wanted = self.first, self.wanted or Pipeline()
        if counts := self._open_counts():
            source = self.load(source.mesh, self._counts(like, counts[0]), AS_WRITTEN)
        graph = prepared(source.graph, _ANY_STAGES)
        staged(graph)  # An obstacle to every pipeline says more than an estimate would.
        guesser = Guesser(graph, source.mesh.priced_machine, source.freedom, self.terms)
        counts, layers = counts or [guesser.layers.loop.params["length"]], guesser.layers.count
        if wanted.microbatches not in (None, *counts):
            raise ObstacleError(f"its counts of microbatches can be {_listed(counts)} only")
        found: list[Guess] = []
        for mesh, axis in self._meshes(layers):
            network, size = Network(mesh, self.cost_model), mesh.shape[axis]
            if wanted.repeats:
                stages = Stages(size, axis, wanted.repeats)
                own = [Timetable(stages, count, layers) for count in counts]
                found += [guesser.guess(network, x) for x in own if 1 < stages.repeats <= layers]
            found += guesser.guesses(network, axis, counts)
        if not (found := [x for x in dict.fromkeys(found) if _is_as(wanted, _described(x))]):
            raise ObstacleError(f"its {layers} layers allow no pipeline of {wanted}")
        return sorted(found, key=lambda x: x.rank)

    @property
    def _chooses_freely(self) -> bool:
        """A program's own shardings are written in the axes of one mesh."""
        graph = self.first.graph
        is_held = kept_constraints(self.first) or any(isinstance(x, ShardMap) for x in graph.ops)
        return self.chooses_mesh and not (is_held or graph.pins)

    def _meshes(self, layers: int) -> list[tuple[DeviceMesh, int]]:
        first, wanted, is_free = self.first, self.wanted or Pipeline(), self._chooses_freely
        every = list(on_machine(first.mesh.priced_machine)) if is_free else on_mesh(first.mesh)
        found = [
            (mesh, axis)
            for mesh, axis in every
            if wanted.stages in (None, mesh.shape[axis]) and wanted.axis in (None, mesh.names[axis])
        ]
        axes = sorted({f"{mesh.names[axis]} ({mesh.shape[axis]})" for mesh, axis in every})
        if not found:
            raise ObstacleError(f"the mesh axes that stages could lie on are: {_listed(axes)}")
        if not (found := [(mesh, axis) for mesh, axis in found if mesh.shape[axis] <= layers]):
            raise ObstacleError(f"its {layers} layers are fewer than the stages: {_listed(axes)}")
        return found

    def _best_of(
        self, guesses: list[Guess], like: Source, rival_seconds: float | None
    ) -> tuple[Found | None, list[Trial], InfeasibleError | None]:
        """Solve those that may beat a rival. With none, at least one is solved, and must be."""
        best: Found | None = None
        solved: dict[Guess, float | None] = {}
        refusal, obstacle, form, budget = None, None, AS_WRITTEN, _SOLVED_OPS
        for guess in (varied := list(_varied(guesses)))[:_MOST_SOLVED]:
            is_due = rival_seconds is None and not solved
            if not is_due and (self.terms.expired or (best and budget < 0)):
                break
            if not is_due and not self._may_win(guess, varied[0], rival_seconds):
                break
            try:
                source = self._loaded(guess, like, form)
            except ObstacleError as error:
                obstacle = obstacle or error
                continue
            axes = len(real_axes(source.mesh.shape))
            budget -= 2 * len(source.graph.ops) * 4 ** max(0, axes - 2)
            solved[guess] = None
            try:
                found = self.solve(source) if best else self._in_any_form(source)
            except InfeasibleError as error:
                refusal = refusal or error
                continue
            if self._chooses_freely:
                own = Alternative(source.mesh, found[1].cost.step_seconds, found[1].cost.peak_bytes)
                found = found[0], replace(found[1], alternatives=(own,))
            solved[guess], form = found[1].cost.step_seconds, found[0].form
            if best is None or wary_seconds(found[1]) < wary_seconds(best[1]):
                best, solved = found, {guess: solved[guess], **solved}
        if obstacle and not solved:
            raise obstacle
        if best:
            best = self._concluded(best)
            solved[next(iter(solved))] = best[1].cost.step_seconds
        trials = [Trial(str(_described(x)), seconds, True) for x, seconds in solved.items()]
        for guess in [x for x in varied if x not in solved][: _MOST_LISTED - len(solved)]:
            seconds = None if guess.excess_bytes else guess.seconds
            trials.append(Trial(str(_described(guess)), seconds, False))
        return best, trials, refusal

    def _loaded(self, guess: Guess, like: Source, form: Form) -> Source:
        """If the head cannot run on one stage, all share it."""
        table, mesh = guess.timetable, guess.network.mesh
        counts, stages = self._counts(like, table.microbatches), table.stages
        if stages.holds_ends:
            with contextlib.suppress(ObstacleError):
                return self.load(mesh, counts, form._replace(stages=stages))
        return self.load(mesh, counts, form._replace(stages=stages._replace(holds_ends=False)))

    def _may_win(self, guess: Guess, first: Guess, rival_seconds: float | None) -> bool:
        """One whose estimate does not beat the rival could gain little, and takes long."""
        most_seconds = min((1 + _NEAR_SHARE) * first.seconds, rival_seconds or math.inf)
        may_fit = guess.excess_bytes <= _NEAR_SHARE * self.terms.limit_bytes
        return may_fit and guess.seconds < most_seconds

    def _in_any_form(self, source: Source) -> Found:
        return search_forms(source, self.solve, self.solve, self.terms)


def _is_near(own: Planned, rival: Planned) -> bool:
    """Whether a plan may yet win, once it is concluded."""
    return wary_seconds(own) < (1 + _NEAR_SHARE) * wary_seconds(rival)


def _varied(guesses: list[Guess]) -> Iterator[Guess]:
    """The best for each count of stages and of microbatches, and for each schedule."""
    seen = set()
    for guess in guesses:
        own = _described(guess)
        if (key := (own.stages, own.microbatches, own.schedule)) not in seen:
            seen.add(key)
            yield guess


def _described(guess: Guess) -> Pipeline:
    return described(guess.timetable, guess.network.mesh.names)


def _is_as(wanted: Pipeline, own: Pipeline) -> bool:
    return all(x in (None, y) for x, y in zip(wanted, own, strict=True))


def _listed(items: list[int] | list[str]) -> str:
    return ", ".join(map(str, items)) or "none"


def _why_not(best: Trial, own: Trial) -> str:
    if best.step_seconds is None or own.step_seconds is None:
        return f"no pipeline {'was found' if best.is_solved else 'is estimated'} to fit"
    how = "predicted" if best.is_solved else "roughly estimated"
    times = format_seconds(best.step_seconds), format_seconds(own.step_seconds)
    reason = f"the best pipeline ({best.name}) is {how} to take {times[0]}, against {times[1]}"
    return reason + ", which is no safe gain" * (best.step_seconds < own.step_seconds)


def _unproven(error: InfeasibleError, more: str) -> InfeasibleError:
    """Not every pipeline is tried."""
    return InfeasibleError(f"{error}\n{more}", error.least_bytes, error.limit_bytes, False)


def _with_verdict(
    found: Found, reason: str, trials: list[Trial], loser: Planned | None = None
) -> Found:
    source, planned = found
    timed_out = planned.solver.timed_out or bool(loser and loser.solver.timed_out)
    notes = (*planned.solver.restrictions, *[_BY_ESTIMATE] * bool(source.form.stages))
    solver = replace(planned.solver, restrictions=notes, timed_out=timed_out)
    return source, replace(planned, solver=solver, pipelining=Verdict(reason, tuple(trials)))
