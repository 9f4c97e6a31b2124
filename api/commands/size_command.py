"""`torusplan size`: the smallest slice that fits a model, and what each larger one gives."""

import argparse
import contextlib
import io
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from torusplan.commands import sizes
from torusplan.commands.found_model import Model
from torusplan.commands.machine_rows import (
    Outcome,
    Row,
    cells_of,
    footnotes,
    joined_notes,
    table_of,
)
from torusplan.commands.model_job import job_of
from torusplan.commands.model_lookup import LARGEST
from torusplan.commands.outputs import check_outputs, finish, write
from torusplan.commands.own_code import blaming
from torusplan.commands.plan_command import check_memory
from torusplan.commands.workers import parallel_map, usual_jobs
from torusplan.planner.analysis.analyser import analyse
from torusplan.planner.base.errors import InfeasibleError, InvalidValueError
from torusplan.planner.hardware.machine import Machine
from torusplan.reports.tokens import count_tokens
from torusplan.reports.wording import duration_text, rate_text

_VERSION = 1
_HEADER = (
    *("machine", "chips", "fits", "batch", "memory", "host", "step", "first token"),
    *("tokens/s/chip", "MFU", "time", "chip-hours", "mesh", "pipeline"),
)
_LEGEND = """\
All figures are predicted. Memory is the peak per device, of the limit; where none fitted,
the least found."""
_NEAR = 1.005  # Costs that differ by less are not told apart.


def run(options: argparse.Namespace) -> None:
    """Print a row for each slice, the smallest first. It fails only if none fits."""
    check_outputs(options, [options.model])
    slices = sizes.slices_to_try(options)
    check_memory(options.memory, slices[0])
    model = sizes.model_on(slices[0], options)
    check_outputs(options, filter(None, [model.own_file]))
    if options.tokens:
        _check_has_tokens(model, slices[0], options)
    # A new process runs the main script again, which a caller of `cli.main` may not expect.
    jobs = options.jobs or (usual_jobs() if options.is_own_process else 1)
    with parallel_map(min(jobs, len(slices)), sizes.__name__) as map_:
        too_small, outcomes = sizes.sized(slices, options, map_)
    planned = [_with_rates(row, options.tokens) for row, _ in outcomes.values()]
    rows = [*filter(None, [too_small]), *planned]
    fitting = [row for row in rows if row["fits"]]
    notes = _notes(model, list(outcomes.values()), options)
    lines = [
        *notes,
        "",
        table_of(_HEADER, list(map(_cells, rows))),
        "",
        *_answers(fitting, options),
        _LEGEND,
        *([_why_unplanned(too_small)] if too_small else []),
        *footnotes(list(outcomes), planned),
    ]
    data = {
        "format": "torusplan-sizes",
        "version": _VERSION,
        "assumptions": notes,
        "chip": options.chip.name,
        "tokens": options.tokens,
        "smallest": fitting[0]["machine"] if fitting else None,
        "machines": rows,
    }
    if options.plot and fitting:
        write(options.plot, _picture(rows, options))
    finish("\n".join(lines), json.dumps(data, indent=1) + "\n", options)
    if not fitting:
        most = rows[-1]["chips"]
        raise InfeasibleError(
            f"no plan was found to fit any slice of up to {most:,} chip{'s' * (most > 1)}: raise "
            f"--max-chips, or ask `torusplan plan` what would fit {rows[-1]['machine']!r}"
        )


def _check_has_tokens(model: Model, machine: Machine, options: argparse.Namespace) -> None:
    job = job_of(model, machine, options, pins={})
    with contextlib.redirect_stdout(sys.stderr), blaming(model.own_file):
        if job.options["tokens"] or count_tokens(analyse(job.source.graph)):
            return
    way_out = ", or return the option tokens=N, for those of one step" * bool(model.own_file)
    raise InvalidValueError(
        f"--tokens does not apply to {options.model}, in whose step no tokens can be counted: "
        f"leave it out{way_out}"
    )


def _with_rates(row: Row, tokens: int | None) -> Row:
    if not (rate := row.get("tokens_per_second")):
        return row
    row = row | {"tokens_per_second_per_chip": rate / row["chips"]}
    if tokens:
        row |= {"job_seconds": tokens / rate, "chip_hours": tokens / rate * row["chips"] / 3600}
    return row


def _notes(model: Model, outcomes: Sequence[Outcome], options: argparse.Namespace) -> list[str]:
    """The default batch grows with the slice, so the smallest one's step stands for them all."""
    fitting = [x for x in outcomes if x.notes]
    if options.batch == LARGEST or not fitting:
        return joined_notes(outcomes) or [model.notes[0]]
    first, notes = fitting[0]
    if all(x.notes == notes for x in fitting):
        return list(notes)
    return [
        *notes,
        f"That step is for {first['machine']}. The batch grows with the slice, unless --batch "
        "fixes it.",
    ]


def _cells(row: Row) -> dict[str, str]:
    cells = cells_of(row) | {"chips": f"{row['chips']:,}"}
    if row.get("estimated"):
        cells["fits"] = "estimated not"
    if "tokens_per_second_per_chip" in row:
        cells["tokens/s/chip"] = rate_text(row["tokens_per_second_per_chip"])
    if "chip_hours" in row:
        cells["time"] = duration_text(row["job_seconds"])
        cells["chip-hours"] = rate_text(row["chip_hours"])
    return cells


def _answers(fitting: Sequence[Row], options: argparse.Namespace) -> Iterator[str]:
    if not fitting:
        return
    among = "powers of two" + f" from {options.min_chips:,}" * (options.min_chips > 1)
    yield f"Smallest slice found to fit: {_named(fitting[0])}, among the {among}."
    if rated := [row for row in fitting if "tokens_per_second_per_chip" in row]:
        most = max(row["tokens_per_second_per_chip"] for row in rated)
        best = next(row for row in rated if row["tokens_per_second_per_chip"] * _NEAR >= most)
        cells = _cells(best)
        if options.tokens:
            yield (
                f"Cheapest for {options.tokens:,} tokens: {_named(best)}, with "
                f"{cells['chip-hours']} chip-hours in {cells['time']} of steps alone."
            )
        else:
            yield f"Most tokens a second per chip: {_named(best)}. --tokens gives chip-hours."
    yield ""


def _named(row: Row) -> str:
    return f"{row['machine']} ({row['chips']:,} chip{'s' * (row['chips'] > 1)})"


def _why_unplanned(row: Row) -> str:
    return (
        f"No plan was sought on {row['machine']} or below: its memory is an estimate, with every "
        "tensor split evenly."
    )


def _picture(rows: Sequence[Row], options: argparse.Namespace) -> bytes:
    from torusplan.plots._sizing import sizing_figure  # Matplotlib is slow to import.

    figure = sizing_figure(rows, f"{options.model} on {options.chip.name}", options.tokens)
    figure.savefig(file := io.BytesIO(), format=Path(options.plot).suffix[1:].lower(), dpi=150)
    return file.getvalue()
