"""The parts of a report, and of an explanation, on the pipeline."""

from collections.abc import Iterator, Sequence

from torusplan.planner.base.units import format_seconds
from torusplan.planner.pipelining.choices import Trial
from torusplan.reports.blocks import Block, Bullets, Fact, Section, Table
from torusplan.reports.summary import Pipelining, Staged
from torusplan.reports.wording import change_text, counted, share_text

NOT_CONSIDERED = (
    "No pipeline was considered. By default one is considered only on a machine of several slices "
    "or nodes, and what_if never adds one. Give plan_sharding pipeline=True (--pipeline) to let "
    "the planner decide, or pipeline=tp.Pipeline() to demand one. The step must call "
    "tp.microbatched over a stack of alike layers."
)
_SHARED_ENDS = (
    "The work outside the layers, such as the embedding and the head, belongs to no stage: it runs "
    "on the whole mesh."
)
_HELD_ENDS = (
    "The work before the layers, such as the embedding, belongs to no stage: it runs on the whole "
    "mesh. What follows a pass, such as the head, runs on the stage where that pass ends, and the "
    "other stages gain nothing in that time, which the bubble leaves out."
)


def bubble_fact(staged: Staged, step_seconds: float) -> Fact:
    """The row among the predictions."""
    share = share_text(staged.bubble_seconds / (step_seconds or 1))
    detail = f"{share} of the step, and part of the times here"
    return Fact("Pipeline bubble", format_seconds(staged.bubble_seconds), detail)


def pipeline_section(pipelining: Pipelining) -> Section:
    """One sentence, for a plan that has no pipeline."""
    if not (staged := pipelining.chosen):
        return Section("Pipeline", [verdict_text(pipelining)])
    sentences = Bullets([verdict_text(pipelining), *stage_sentences(staged)])
    return Section(f"Pipeline: {staged} (predicted)", [sentences, *trial_blocks(pipelining.trials)])


def verdict_text(pipelining: Pipelining) -> str:
    """Why there is a pipeline, or is none."""
    outcome = "The layers run in stages" if pipelining.chosen else "There is no pipeline"
    return f"{outcome}, because {pipelining.reason}."


def trial_blocks(trials: Sequence[Trial]) -> Iterator[Block]:
    """A table of them, unless the plan's own is the only one."""
    if len(trials) < 2:
        return
    rows = [[x.name, *_trial_cells(x, trials[0])] for x in trials]
    yield Table(["considered", "step", "against plan", "figure"], "tnnt", rows)
    if not all(x.is_solved for x in trials):
        yield (
            "A rough estimate comes from a formula, and no plan was made for it. "
            "pipeline=tp.Pipeline(...) plans one in full."
        )


def _trial_cells(trial: Trial, own: Trial) -> tuple[str, str, str]:
    basis = "solved" if trial.is_solved else "rough estimate"
    if trial.step_seconds is None:
        return "no fit found" if trial.is_solved else "no fit", "", basis
    change = "this plan" if trial is own else change_text(own.step_seconds or 0, trial.step_seconds)
    return format_seconds(trial.step_seconds), change, basis


def stage_sentences(staged: Staged) -> Iterator[str]:
    """How the layers are divided, and what that costs."""
    yield _division(staged)
    yield _bubble(staged)
    if staged.slots:
        yield _activations(staged)
    yield (
        f"Passing microbatches between stages takes {format_seconds(staged.permute_seconds)}, of "
        f"which {format_seconds(staged.exposed_permute_seconds)} is exposed. The other collectives "
        f"over {staged.axis} take {format_seconds(staged.other_seconds)}, of which "
        f"{format_seconds(staged.exposed_other_seconds)} is exposed."
    )
    if cause := exchange_cause(staged):
        what = "weights and their gradients" if staged.slots else "weights"
        yield (
            f"Since {cause}, the arguments cannot be stored with each stage's layers on that "
            f"stage. So the {what} are exchanged over {staged.axis} once a step, which is priced."
        )
    yield _HELD_ENDS if staged.holds_ends else _SHARED_ENDS


def exchange_cause(staged: Staged) -> str:
    """Why a split of the arguments cannot give each stage its own layers, or "" if one can."""
    causes = {
        "the layers are unrolled": staged.unrolled,
        "the stages do not divide the layers": staged.layers % staged.stages,
        "each stage has several runs of layers": staged.repeats > 1,
    }
    found = [cause for cause, holds in causes.items() if holds]
    return " and ".join(filter(None, [", ".join(found[:-1]), *found[-1:]]))


def _division(staged: Staged) -> str:
    text = f"Of the {staged.layers} layers, each stage runs {staged.timetable.chunk} in a tick"
    if staged.repeats > 1:
        text += f", and a microbatch goes round the stages {staged.repeats} times"
    if not (extra := staged.padding_layers):
        return f"{text}."
    verbs = "takes time but changes" if extra == 1 else "take time but change"
    return f"{text}. That adds {counted(extra, 'padding layer')}, which {verbs} nothing."


def _bubble(staged: Staged) -> str:
    size, count, repeats = staged.stages, staged.microbatches, staged.repeats
    text = (
        f"A stage is idle in {staged.ticks - count * repeats} of the {staged.ticks} ticks of a "
        f"pass, or {share_text(staged.idle_share)}."
    )
    if repeats == 1:
        return f"{text} That is (S-1)/(M+S-1), for S={size} stages and M={count} microbatches."
    terms = f"(S-1)/(M*R+S-1), for S={size} stages, M={count} microbatches and R={repeats} repeats"
    if count % size:
        return f"{text} That is more than {terms}, because S does not divide M."
    return f"{text} That is {terms}."


def _activations(staged: Staged) -> str:
    if staged.slots > staged.microbatches * staged.repeats:
        return (
            f"For the backward pass, each stage keeps the activations of all {staged.microbatches} "
            "microbatches, and has room for one more tick's, which it fills while idle."
        )
    return (
        f"For the backward pass, each stage keeps the activations of {staged.slots} of the "
        f"{staged.microbatches} microbatches at a time."
    )
