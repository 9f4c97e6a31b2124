"""Chooses whether to pipeline, and how. The most promising pipelines each get their own search."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torusplan.pipeline_candidates import Candidates, pipeline_of
from torusplan.planner.base.errors import InfeasibleError, InvalidValueError
from torusplan.planner.base.layout import real_axes
from torusplan.planner.base.units import format_bytes, format_seconds
from torusplan.planner.frontend.form import AS_WRITTEN
from torusplan.planner.pipelining.choices import Trial, Verdict
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.program.planned import Alternative, Planned
from torusplan.planner.search.choose import Terms, conclude
from torusplan.planner.search.headroom import wary_seconds
from torusplan.planner.search.plainest import NEAR
from torusplan.planner.search.promising import Losses
from torusplan.planner.search.stage_guesses import Guess
from torusplan.restating import search_forms
from torusplan.searching import Found
from torusplan.source import Source

NO_PIPELINE = "no pipeline"

_NOTABLE_LOSS = 0.05  # Of the step. Few pipelines have a smaller bubble.
_NEAR_SHARE = 0.1  # What is within this share of the best, or of the memory limit, may yet win.
_SOLVED_OPS = 3000  # No other pipeline is solved after so many. On a third axis each counts as 4.
_MOST_SOLVED = 3
_MOST_LISTED = 5
_BY_ESTIMATE = "the bound is for this pipeline and mesh, of the few that a rough estimate favoured"
_NO_TIME = "no time was left to look for one"


class _Outcome(NamedTuple):
    """The best pipelined plan, concluded, whose trial is the first; and the first refusal."""

    found: Found | None
    trials: list[Trial]
    refusal: InfeasibleError | None


@dataclass(frozen=True)
class PipelineSearch:
    """Its plans are concluded, and have a `Verdict`.

    Attributes:
        solve: Gives the plan that fits on a source's own mesh, or raises.
    """

    candidates: Candidates
    solve: Callable[[Source], Found]
    terms: Terms

    def best_pipelined(self) -> Found:
        """The best plan with a pipeline that is as wanted.

        Raises:
            InfeasibleError: None was found to fit.
            InvalidValueError: No such pipeline can be made.
        """
        try:
            found, trials, refusal = self._outcome(self.candidates.first, None)
        except ObstacleError as obstacle:
            raise InvalidValueError(
                f"the program cannot be pipelined as asked, because {obstacle}. With "
                "pipeline=True it is planned without a pipeline where none is possible"
            ) from obstacle.__cause__
        if found is None:
            assert refusal
            raise _unproven(refusal, f"That is with the pipeline of {trials[0].name}.")
        return _with_verdict(found, "pipeline= asks for it", trials)

    def best_of_all(self, unpipelined: Callable[[], Found]) -> Found:
        """The best plan, with a pipeline or without.

        Raises:
            InfeasibleError: None was found to fit.
        """
        try:
            plain = unpipelined()
        except InfeasibleError as error:
            return self._in_place_of(error)
        try:
            self._check_worthwhile(plain[1])
            found, trials, _ = self._outcome(plain[0], plain[1].cost.step_seconds)
        except ObstacleError as obstacle:
            return _with_verdict(self._concluded(plain), str(obstacle), [])
        if not (found and _gains(found[1], plain[1], _NEAR_SHARE)):
            plain = self._concluded(plain)
        own = Trial(NO_PIPELINE, plain[1].cost.step_seconds, True)
        if found and _gains(found[1], plain[1], NEAR):
            times = (format_seconds(x[1].cost.step_seconds) for x in (found, plain))
            reason = "that is predicted to take {}, against {} with no pipeline".format(*times)
            return _with_verdict(found, reason, [trials[0], own, *trials[1:]], plain[1])
        return _with_verdict(plain, _why_not(trials[0], own), [own, *trials], found and found[1])

    def _concluded(self, found: Found) -> Found:
        return found[0], conclude(found[1], self.terms)

    def _in_place_of(self, error: InfeasibleError) -> Found:
        try:
            self.candidates.check_microbatched()
            found, trials, _ = self._outcome(self.candidates.first, math.inf)
        except ObstacleError as obstacle:
            if str(obstacle) == _NO_TIME:
                raise _unproven(error, f"That is with no pipeline: {_NO_TIME}.") from None
            raise error from None
        if found is None:
            how = "was found" if trials[0].is_solved else "is estimated"
            raise _unproven(error, f"That is with no pipeline. None {how} to fit either.") from None
        limit = format_bytes(self.terms.limit_bytes)
        reason = f"no plan without a pipeline was found to fit {limit}"
        return _with_verdict(
            found, reason, [trials[0], Trial(NO_PIPELINE, None, True), *trials[1:]]
        )

    def _check_worthwhile(self, plain: Planned) -> None:
        """Before the program is traced again, which would slow every plan."""
        self.candidates.check_microbatched()
        cost, computes = plain.cost, plain.program.computes()
        lost = Losses(plain).seconds + cost.exposed_transfer_seconds
        lost += sum(x.seconds * x.op.region.count for x in computes if x.op.is_repeat)
        if lost <= _NOTABLE_LOSS * cost.step_seconds:
            raise ObstacleError(
                f"waiting and repeated work take only {lost / (cost.step_seconds or 1):.1%} of the "
                "predicted step, which is too little to pay for a bubble"
            )

    def _outcome(self, like: Source, rival_seconds: float | None) -> _Outcome:
        """Solve those that may beat a rival. With None, one is solved however it looks."""
        if self.terms.expired and rival_seconds is not None:
            raise ObstacleError(_NO_TIME)
        guesses = self.candidates.ranked(self.terms)
        plans: dict[Guess, Found | None] = {}
        refusal, obstacle, form, ops = None, None, AS_WRITTEN, 0
        for guess in guesses[:_MOST_SOLVED]:
            if plans or rival_seconds is not None:
                is_spent = any(plans.values()) and ops > _SOLVED_OPS
                if is_spent or not self._may_win(guess, guesses[0], rival_seconds):
                    break
                if self.terms.expired:
                    obstacle = ObstacleError(_NO_TIME)
                    break
            try:
                source = self.candidates.loaded(guess, like, form)
                ops += len(source.graph.ops) * 4 ** max(0, len(real_axes(source.mesh.shape)) - 2)
                plans[guess] = found = self._solved(source, in_any_form=not any(plans.values()))
                form = found[0].form
            except ObstacleError as error:
                obstacle = obstacle or error
            except InfeasibleError as error:
                plans[guess], refusal = None, refusal or error
        if obstacle and not plans:
            raise obstacle
        order = sorted(plans, key=lambda x: wary_seconds(y[1]) if (y := plans[x]) else math.inf)
        if best := plans[order[0]] if order else None:
            best = plans[order[0]] = self._concluded(best)
        order += [x for x in guesses if x not in plans][: _MOST_LISTED - len(plans)]
        return _Outcome(best, [_trial(x, plans) for x in order], refusal)

    def _may_win(self, guess: Guess, first: Guess, rival_seconds: float | None) -> bool:
        """One whose estimate does not beat the rival could gain little, and takes long."""
        most_seconds = min((1 + _NEAR_SHARE) * first.seconds, rival_seconds or math.inf)
        may_fit = guess.excess_bytes <= _NEAR_SHARE * self.terms.limit_bytes
        return may_fit and guess.seconds < most_seconds

    def _solved(self, source: Source, in_any_form: bool) -> Found:
        solve = self.solve
        read, plan = (
            search_forms(source, solve, solve, self.terms) if in_any_form else solve(source)
        )
        own = Alternative(read.mesh, plan.cost.step_seconds, plan.cost.peak_bytes)
        return read, replace(plan, alternatives=(own,) * self.candidates.is_mesh_free)


def _gains(own: Planned, rival: Planned, share: float) -> bool:
    """Whether a plan is faster, and by this share once the risks of both are counted."""
    is_faster = own.cost.step_seconds < rival.cost.step_seconds
    return is_faster and wary_seconds(own) * (1 + share) < wary_seconds(rival)


def _trial(guess: Guess, plans: dict[Guess, Found | None]) -> Trial:
    name = str(pipeline_of(guess))
    if guess not in plans:
        return Trial(name, None if guess.excess_bytes else guess.seconds, False)
    found = plans[guess]
    return Trial(name, found[1].cost.step_seconds if found else None, True)


def _why_not(best: Trial, own: Trial) -> str:
    if best.step_seconds is None or own.step_seconds is None:
        return f"none {'was found' if best.is_solved else 'is estimated'} to fit"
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
    timed_out = planned.solver.timed_out or reason == _NO_TIME
    timed_out |= bool(loser and loser.solver.timed_out)
    notes = (*planned.solver.restrictions, *[_BY_ESTIMATE] * bool(source.form.stages))
    solver = replace(planned.solver, restrictions=notes, timed_out=timed_out)
    return source, replace(planned, solver=solver, pipelining=Verdict(reason, tuple(trials)))
