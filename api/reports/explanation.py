"""Why one tensor has its layout, told from what other layouts cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torusplan.planner.base.units import format_bytes, format_seconds
from torusplan.reports.blocks import Bullets, Document, Section, Table
from torusplan.reports.differences import Traffic
from torusplan.reports.page import Page
from torusplan.reports.pipeline_sections import (
    NOT_CONSIDERED,
    stage_sentences,
    trial_blocks,
    verdict_text,
)
from torusplan.reports.report import collectives_table
from torusplan.reports.summary import Collectives, Figures, Pipelining, Spec, to_data
from torusplan.reports.wording import change_text, some, spec_text

_TIE = 1e-9  # Of the step.
_MOST_CAUSES = 3


@dataclass(frozen=True)
class Option:
    """The best plan that was found with the tensor in one layout.

    If none fits, `predicted` is None and `peak_bytes` is the least that was found.
    `collectives` are those that differ from the plan's own.
    """

    spec: Spec
    bytes_per_device: int
    peak_bytes: int
    predicted: Figures | None
    collectives: tuple[Traffic, ...] = ()


@dataclass(frozen=True)
class Answer:
    """All that an explanation says.

    Attributes:
        alike: How many tensors were changed together, as repeated layers are.
        remarks: Sentences on what holds the layout whatever it costs, such as a pin.
        unsolved: How many more layouts it could take.
        collectives: Those of the plan that move this tensor or its update.
    """

    tensor: str
    type: str
    alike: int
    pinned: bool
    remarks: tuple[str, ...]
    memory_limit_bytes: int
    chosen: Option
    alternatives: tuple[Option, ...]
    unsolved: int
    collectives: tuple[Collectives, ...]
    on_host: bool = False


class Explanation(Page):
    """What `Plan.explain` returns."""

    def __new__(cls, answer: Answer) -> "Explanation":
        own = answer.chosen.predicted
        assert own
        title = f"{answer.tensor} is {_split(answer.chosen)}"
        subtitle = f"{answer.type}, {format_bytes(answer.chosen.bytes_per_device)} per device."
        if answer.alike > 1:
            subtitle += f" The figures are for changing {answer.alike} alike tensors together."
        sections = [Section("Why", [" ".join(_reasons(answer, own))])]
        if answer.alternatives:
            sections.append(_alternatives(answer, own))
        if answer.collectives:
            title_of_moves = "Collectives on it and on its update (predicted totals)"
            sections.append(Section(title_of_moves, [collectives_table(answer.collectives)]))
        return cls._of(Document(title, subtitle, sections), to_data(answer))

    @classmethod
    def of_pipeline(cls, pipelining: Pipelining | None) -> "Explanation":
        """Why a plan is pipelined, or is not."""
        title, sections = "The plan has no pipeline", [Section("Why", [NOT_CONSIDERED])]
        if pipelining:
            why = [verdict_text(pipelining), *trial_blocks(pipelining.trials)]
            sections = [Section("Why (predicted)" if pipelining.trials else "Why", why)]
        if pipelining and (staged := pipelining.chosen):
            title = f"The plan has {staged}"
            bubble = f"The bubble takes {format_seconds(staged.bubble_seconds)} of the step."
            sections.append(
                Section("How (predicted)", [Bullets([*stage_sentences(staged), bubble])])
            )
        data = {"pipelining": pipelining and to_data(pipelining)}
        return cls._of(Document(title, "", sections), data)


def _reasons(answer: Answer, own: Figures) -> Iterator[str]:
    yield from answer.remarks
    rivals = [(x.predicted.step_seconds, x) for x in answer.alternatives if x.predicted]
    rivals.sort(key=lambda rival: rival[0])
    margin = _TIE * own.step_seconds
    tied = [x for seconds, x in rivals if abs(seconds - own.step_seconds) <= margin]
    if rivals and rivals[0][0] < own.step_seconds - margin:
        seconds, best = rivals[0]
        change = change_text(own.step_seconds, seconds)
        yield f"The step would be faster ({change}) with it {_split(best)}."
        if not answer.pinned:
            yield "The search stops near the optimum, and only estimates what compute hides."
        yield f"plan.what_if can pin that layout{', on all of them' * (answer.alike > 1)}."
    elif rivals:
        ties = some([spec_text(x.spec) for x in tied], _MOST_CAUSES)
        yield "No layout that was solved is faster" + (f"; it ties with {ties}." if tied else ".")
        for seconds, best in rivals[len(tied) :][:1]:
            extra = format_seconds(seconds - own.step_seconds)
            yield (
                f"The next best, {spec_text(best.spec)}, adds {extra} to the step "
                f"({change_text(own.step_seconds, seconds)}): {_causes(best, own)}"
            )
    if too_large := [_split(x) for x in answer.alternatives if not x.predicted]:
        limit = format_bytes(answer.memory_limit_bytes)
        yield f"No plan was found to fit in {limit} with it {' or '.join(too_large)}."


def _split(option: Option) -> str:
    return f"split {spec_text(option.spec)}" if any(option.spec) else "replicated"


def _alternatives(answer: Answer, own: Figures) -> Section:
    def order(option: Option) -> tuple[bool, float]:
        found = option.predicted
        return (False, found.step_seconds) if found else (True, option.peak_bytes)

    rows = [[*_cells(answer.chosen, "chosen"), ""]]
    for x in sorted(answer.alternatives, key=order):
        change = change_text(own.step_seconds, x.predicted.step_seconds) if x.predicted else ""
        rows.append([*_cells(x, change), _causes(x, own)])
    header = ["layout", "per device", "step", "change", "peak memory", "what changes"]
    more = f"Other layouts, not solved: {answer.unsolved}. Raise max_layouts to see them."
    title = "Alternatives (predicted, with the rest of the plan solved again for each)"
    return Section(title, [Table(header, "cnnnnp", rows), *[more] * bool(answer.unsolved)])


def _cells(option: Option, change: str) -> Sequence[str]:
    step = format_seconds(option.predicted.step_seconds) if option.predicted else "no fit found"
    sizes = format_bytes(option.bytes_per_device), format_bytes(option.peak_bytes)
    return spec_text(option.spec), sizes[0], step, change, sizes[1]


def _causes(option: Option, own: Figures) -> str:
    """The terms that make up the change in the step, and then the collectives behind them."""
    if option.predicted is None:
        return ""
    terms = {
        "compute": option.predicted.compute_seconds - own.compute_seconds,
        "exposed communication": option.predicted.exposed_seconds - own.exposed_seconds,
        "exposed transfers": (
            option.predicted.exposed_transfer_seconds - own.exposed_transfer_seconds
        ),
    }
    changes = [
        (f"{x.kind} over {'*'.join(x.axes)}", x.seconds[1] - x.seconds[0])
        for x in option.collectives
    ]
    changes[_MOST_CAUSES:] = [("others", sum(seconds for _, seconds in changes[_MOST_CAUSES:]))]
    step, collectives = (
        ", ".join(f"{name} {_signed(x)}" for name, x in pairs if abs(x) > _TIE * own.step_seconds)
        for pairs in (terms.items(), changes)
    )
    return f"{step or 'no time changes'}." + (
        f" Collectives: {collectives}." if collectives else ""
    )


def _signed(seconds: float) -> str:
    return f"{'-' if seconds < 0 else '+'}{format_seconds(abs(seconds))}"
