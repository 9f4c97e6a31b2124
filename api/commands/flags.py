"""Every command and its flags. A command runs `run(options)` of the module with its name."""

import argparse
import functools
import importlib.metadata
from collections.abc import Collection, Sequence
from typing import Any

from torusplan.commands import typed
from torusplan.commands.model_lookup import (
    ATTENTIONS,
    BUILT_IN,
    DTYPES,
    FORMATS,
    LARGEST,
    MODES,
    OPTIMIZERS,
    dtype_named,
)
from torusplan.commands.typed import Parser, argument
from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.base.units import parse_bytes, parse_count
from torusplan.planner.base.validation import suggestion
from torusplan.planner.hardware.presets import parse_shape

_MACHINE = "such as v5p-128, tpu-v5e:8x16, h100-32 or lab.toml; see `torusplan machines`"
_ONLY_IN_PYTHON = ("explain", "what_if", "verify")
_SAVED = "a saved plan, or a JSON report"


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The options in a command line. It exits after help, or with 2 after a mistake."""
    parser = Parser(
        "torusplan",
        description="An auto-sharding planner for JAX.",
        epilog="Try: torusplan plan llama3-70b --machine v5p-128. Exit codes: 0 done, 1 failed, "
        "2 bad usage or input, 3 no fit found, 4 an error in your model's code, 130 interrupted.",
    )
    version = importlib.metadata.version("torusplan")
    parser.add_argument("--version", action="version", version=f"torusplan {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for add in (_plan, _compare, _size, _show, _diff, _cost, _machines, _calibrate, _solve, _demo):
        summary, _, more = (add.__doc__ or "").partition("\n\n")
        brief = summary[:1].lower() + summary[1:-1]
        command = commands.add_parser(add.__name__[1:], help=brief, description=f"{summary} {more}")
        add(command)
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    if not words:
        parser.exit(2, parser.format_help())
    if words[0] in commands.choices:
        commands.choices[words[0]].check_flags(words[1:])
    elif (method := words[0].replace("-", "_")) in _ONLY_IN_PYTHON:
        parser.error(
            f"{method} is not a command, but a method of a plan in Python: `torusplan plan ... -o "
            f"plan.json` prints the lines that open the plan; then call plan.{method}(...)"
        )
    elif not words[0].startswith("-"):
        parser.error(f"unknown command {words[0]!r}.{suggestion(words[0], commands.choices)}")
    else:
        parser.check_flags(words[:1])
    return parser.parse_args(typed.with_units_joined(words))


def _plan(parser: Parser) -> None:
    """Choose how to shard a model on a machine.

    It needs no accelerator. Every figure is predicted.
    """
    _add_machines(parser, _MACHINE)
    _add_model(parser)
    add = _add_search(parser).add_argument
    add(
        "--mesh",
        type=argument(typed.mesh),
        help="the logical mesh, such as 16x4 or data=16,model=4 (a named size may be -1, for "
        "the rest); default: the best one found",
    )
    add(
        "--pin",
        type=argument(typed.pin),
        action="append",
        default=[],
        metavar="PATH=AXES",
        help="keep a layout, such as batch=data or 'state/params/head=-,model'; it needs --mesh, "
        "and may be repeated",
    )
    add = _add_reports(parser).add_argument
    add("-o", "--output", metavar="FILE", help="save the plan; gzipped if FILE ends in .gz")
    add("--rules", metavar="FILE", help="write Flax's rules and MaxText's settings to a .py file")
    add("--trace", metavar="FILE", help="write the predicted timeline as JSON, for Perfetto")


def _compare(parser: Parser) -> None:
    """Plan one model on several machines, and print a table."""
    _add_machines(parser, f"repeat it, or put commas between names, {_MACHINE}")
    _add_model(parser)
    _add_search(parser)
    parser.add_argument("--json", metavar="FILE", help="write the table as JSON; - is stdout")


def _size(parser: Parser) -> None:
    """Find the smallest slice that fits a model, and price each larger one.

    Each slice has twice the chips of the one before, and is planned as `torusplan plan` would.
    """
    add, count = parser.add_argument, argument(parse_count)
    add(
        "--chip",
        required=True,
        type=argument(typed.chip),
        metavar="NAME",
        help="such as v6e, v5p or h100; see `torusplan machines`",
    )
    add(
        "--tokens",
        type=argument(typed.tokens),
        metavar="N",
        help="those of the whole job, such as 300B, 15T or 2e12, for its time and chip-hours",
    )
    add("--min-chips", type=count, default=1, metavar="N", help="try no smaller slice")
    add(
        "--max-chips",
        type=count,
        metavar="N",
        help="try no larger slice; default: 256, or 4 times the smallest that may fit",
    )
    add(
        "--slice-chips",
        type=count,
        metavar="N",
        help="divide more chips among slices or nodes of N; default: the largest on offer",
    )
    _add_model(parser)
    add = _add_search(parser).add_argument
    add(
        "--jobs",
        type=count,
        metavar="N",
        help="plan N slices at once, each in a process; default: one a core, and at most 8",
    )
    add = parser.add_argument_group("output").add_argument
    add("--plot", metavar="FILE", help="draw the table, in a .png, .svg or .pdf file")
    add("--json", metavar="FILE", help="write the table as JSON; - is stdout")


def _show(parser: Parser) -> None:
    """Print the report of a saved plan.

    It runs none of the model's code.
    """
    parser.add_argument("file", metavar="FILE", help=_SAVED)
    _add_reports(parser)


def _diff(parser: Parser) -> None:
    """Say how two saved plans differ."""
    parser.add_argument("before", metavar="A", help=_SAVED)
    parser.add_argument("after", metavar="B", help="another")
    _add_reports(parser)


def _cost(parser: Parser) -> None:
    """Predict collectives on a torus, against a flat ring."""
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--dims", type=argument(parse_shape), metavar="AxBxC", help="the torus, such as 4x4x4")
    add("--nodes", type=argument(parse_count), metavar="N", help="or the best torus of N nodes")
    add("--machine", metavar="NAME", help=f"or a machine, {_MACHINE}")
    add = parser.add_argument
    add(
        "--payload",
        type=argument(parse_bytes),
        default=2**30,
        metavar="SIZE",
        help="the buffer on each node; default: 1GiB",
    )
    latency, bandwidth = (argument(typed.figure(key)) for key in ("hop_latency", "link_bandwidth"))
    add("--alpha", type=latency, metavar="TIME", help="the latency of a hop; default: 1us")
    add("--beta", type=bandwidth, metavar="RATE", help="one link, one way; default: 90GB/s")


def _machines(parser: Parser) -> None:
    """List the preset chips, or print one machine's figures."""
    parser.add_argument("name", nargs="?", metavar="NAME", help="a chip, a machine or its file")


def _calibrate(parser: Parser) -> None:
    """Measure the attached devices and write a machine file.

    It times matmuls, memory traffic and collectives, and writes the machine that fits best. On
    several hosts, run it on each.
    """
    add = parser.add_argument
    add("-o", "--output", default="machine.toml", metavar="FILE", help="default: %(default)s")
    add("--shape", metavar="AxB", help="the machine's axes; by default they are detected")
    add(
        "--sample-time",
        type=argument(typed.seconds),
        default=0.05,
        metavar="S",
        help="sizes grow until one run takes this long; default: %(default)s",
    )
    add = parser.add_argument_group("several processes").add_argument
    add("--distributed", action="store_true", help="let JAX detect a TPU slice, Slurm or MPI")
    add("--coordinator", metavar="HOST:PORT", help="or else: where process 0 listens")
    add("--processes", type=int, metavar="N", help="how many there are")
    add("--rank", type=int, metavar="R", help="which this one is, from 0")


def _solve(parser: Parser) -> None:
    """Solve a problem in the IOPDDL contest's format.

    The last line of output is the JSON list of choices, or [] if none was found that fits.
    """
    parser.add_argument("file", metavar="FILE", help="JSON, plain or gzipped")
    parser.add_argument(
        "--time-limit",
        type=argument(typed.seconds),
        metavar="S",
        help="search until the optimum is proven or S seconds have passed, reading included; "
        "without it, a fixed amount of work gives the same answer on every run",
    )


def _demo(_: Parser) -> None:
    """Plan a transformer and train it on 8 simulated devices."""


def _add_machines(parser: Parser, advice: str) -> None:
    add = parser.add_argument
    add(
        "--machine",
        required=True,
        action="extend",
        type=typed.machines,
        metavar="NAME",
        help=advice,
    )


def _add_model(parser: Parser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"{', '.join(BUILT_IN)}; a Hugging Face config.json, or its folder; or "
        "module:function or file.py:function, which returns (step, args)",
    )
    add = parser.add_argument_group("the model").add_argument
    count, switch = argument(parse_count), argparse.BooleanOptionalAction
    add(
        "--batch",
        "--batch-size",
        type=argument(_batch),
        metavar="N",
        help="sequences or examples in a step, over all devices, or max for the largest that fits "
        "in one microbatch, or in --microbatches; default: one sequence a device",
    )
    add("--length", "--seq-len", type=count, metavar="N", help="tokens a sequence; default: 4k")
    add("--mode", **_one_of(MODES), help="default: train")
    add(
        "--dtype",
        type=argument(dtype_named),
        choices=DTYPES,
        help="what the layers compute in, or bf16, fp16, fp32; default: bfloat16",
    )
    add(
        "--weights",
        **_one_of(FORMATS),
        help="quantise the layers' matrices, for serving or under --lora; default: in --dtype",
    )
    add("--cache", **_one_of(FORMATS), help="quantise the keys and values; default: in --dtype")
    add("--lora", type=count, metavar="RANK", help="freeze the weights, and train adapters")
    add("--optimizer", **_one_of(OPTIMIZERS), help="default: adam")
    add("--attention", **_one_of(ATTENTIONS), help="default: fused, which runs as a kernel")
    add(
        "--checkpoint",
        action=switch,
        help="recompute every layer when training, or nothing; default: the planner chooses what",
    )
    add("--offload", action=switch, help="let the planner use host memory; default: on")
    add(
        "--microbatches",
        type=count,
        metavar="N",
        help="accumulate the gradient over N parts of the batch, where 1 is the whole batch at "
        "once; default: the planner chooses",
    )
    add("--scan", action=switch, help="loop over the layers, which plans faster; default: on")


def _add_search(parser: Parser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the search")
    add = group.add_argument
    add(
        "--memory",
        "--memory-limit",
        type=argument(typed.figure("memory_bytes")),
        metavar="SIZE",
        help="the limit per device, such as 80GiB; default: what a program gets of it",
    )
    add(
        "--time-limit",
        type=argument(typed.seconds),
        metavar="S",
        help="take the best plan found in about S seconds; without it, every run gives the same",
    )
    add(
        "--constraints",
        **_one_of(("keep", "ignore", "baseline")),
        help="what becomes of the program's own sharding constraints; baseline ignores them, and "
        "reports the program's own layout beside the plan; default: keep",
    )
    add(
        "--pipeline",
        action=argparse.BooleanOptionalAction,
        help="let the planner run the layers in stages; default: on for several slices or nodes, "
        "unless --rules is given",
    )
    add("--cost-model", **_one_of(("multiport", "classic")), help="default: multiport")
    add("--no-overlap", action="store_true", help="let no collective run beside compute")
    return group


def _add_reports(parser: Parser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("output")
    group.add_argument("--html", metavar="FILE", help="write the report as one web page")
    group.add_argument("--json", metavar="FILE", help="write the report as JSON; - is stdout")
    return group


def _batch(text: str) -> int | str:
    if text.strip().lower() == LARGEST:
        return LARGEST
    try:
        return parse_count(text)
    except InvalidValueError as error:
        raise InvalidValueError(f"{error}, or {LARGEST} for the largest that fits") from None


def _one_of(known: Collection[str]) -> dict[str, Any]:
    return {"type": argument(functools.partial(typed.chosen, known=known)), "choices": known}
