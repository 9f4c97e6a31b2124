"""From a machine's name to the keywords of `Machine`, refusing slices that do not exist."""

import math
import re
from typing import Any

from torusplan.planner.base.errors import InvalidTypeError, InvalidValueError
from torusplan.planner.base.layout import Shape
from torusplan.planner.base.units import format_shape
from torusplan.planner.base.validation import checked_shape
from torusplan.planner.hardware.chips import (
    Chip,
    find_chip,
    known_chip,
    nearest_chip,
    presets_sentence,
)

# Assumed: none of these is published as a figure of the chip.
HOP_SECONDS = 1e-6
_INFINIBAND_SECONDS = 10e-6
_DATA_CENTRE_SECONDS = 50e-6

_TIMES = r"\s*[x*\u00d7]\s*"
_SIZES = rf"\d{{1,9}}(?:{_TIMES}\d{{1,9}})*"
_COPIES = re.compile(rf"(\d{{1,9}}){_TIMES}((?:[a-z]|7x).*)")
_DASH = r"[-_\s\u2010-\u2015]"  # Documents turn hyphens into dashes.
_BY_SHAPE = re.compile(rf"([^:]+):\s*({_SIZES})|(.+?){_DASH}(\d{{1,9}}{_TIMES}{_SIZES})")
_BY_COUNT = re.compile(rf"([^:]+){_DASH}(\d{{1,9}})")
# "8xH100" and "v5e x 4". In "v7x8" the x may be the chip's own, and "tpu4x4" may be a shape.
_COUNTS_OF_CHIPS = (
    re.compile(rf"(?P<count>\d{{1,9}}){_TIMES}(?P<chip>.+)"),
    re.compile(rf"(?P<chip>.+?)(?<!7)(?<!tpu\d){_TIMES}(?P<count>\d{{1,9}})"),
)
_MOST_NAME_CHARACTERS = 200


def parse_shape(text: str) -> Shape:
    """The sizes in text such as `4x4x8`."""
    if not re.fullmatch(_SIZES, text.strip().strip("()[]").lower().replace(",", "x")):
        raise InvalidValueError(f"cannot read the shape {text!r}: write sizes such as '4x4x8'")
    return checked_shape(map(int, re.findall(r"\d+", text)), "a machine's shape")


def named_figures(name: str) -> dict[str, Any]:
    """The keywords of the `Machine` called `name`. `Machine.parse` lists the forms."""
    if not isinstance(name, str):
        raise InvalidTypeError(
            f"expected a Machine, a name such as 'tpu-v5p:4x4x4' or a file's path, got {name!r}"
        )
    text, copies = name.strip().lower(), 1
    if len(text) > _MOST_NAME_CHARACTERS:
        raise InvalidValueError(f"a machine's name is short, but {name!r:.60} goes on")
    for form in _COUNTS_OF_CHIPS:
        counted = form.fullmatch(text)
        if counted and (chip := known_chip(counted["chip"])) and int(counted["count"]):
            return slice_figures(chip, *possible_slices(chip, int(counted["count"]))[0])
    if several := _COPIES.fullmatch(text):
        copies, text = int(several[1]), several[2]
    match = _BY_SHAPE.fullmatch(text) or _BY_COUNT.fullmatch(text)
    if match is None or copies < 1:
        raise InvalidValueError(f"cannot read the machine {name!r}. {_forms(text)}")
    family, sizes = (part.strip() for part in match.groups() if part is not None)
    shape = parse_shape(sizes)
    if family == "ring":
        if len(shape) > 1 or copies > 1:
            raise InvalidValueError(f"a ring has one axis, as in 'ring:8', but got {name!r}")
        return {"shape": shape, "name": f"ring:{shape[0]}"}
    chip = find_chip(family)
    if chip.is_gpu:
        nodes, gpus = _nodes_and_gpus(chip, shape, copies)
        return slice_figures(chip, (gpus,), nodes)
    if match.re is _BY_COUNT:
        shape = _default_shape(chip, family, shape[0])
    _check_slice(chip, shape)
    return slice_figures(chip, shape, copies)


def slice_figures(chip: Chip, shape: Shape, copies: int = 1) -> dict[str, Any]:
    """The keywords for `copies` slices or nodes of `shape`, whether or not those are on offer."""
    figures: dict[str, Any] = {
        "shape": shape,
        "wrap": chip.wrap(shape),
        "flops": chip.flops,
        "memory_bytes": chip.memory_bytes,
        "memory_bandwidth": chip.memory_bandwidth,
        "link_bandwidth": chip.link_bandwidth,
        "hop_latency": HOP_SECONDS,
        "launch_latency": chip.launch_latency,
        "devices_per_chip": chip.devices_per_chip,
        "name": f"{chip.name}:{format_shape(shape)}",
        "switch": chip.is_gpu,
        "link_efficiency": chip.link_efficiency,
        "matrix_tile": chip.matrix_tile,
        "int8_flops": chip.int8_flops,
        "matmul_efficiency": chip.matmul_efficiency,
        "attention_efficiency": chip.attention_efficiency,
        "memory_efficiency": chip.memory_efficiency,
        "chip": chip.name,
    }
    if copies == 1:
        return figures
    network = {
        "link_bandwidth": chip.network_bandwidth,
        "hop_latency": _INFINIBAND_SECONDS if chip.is_gpu else _DATA_CENTRE_SECONDS,
        "switch": True,
        "link_efficiency": 1.0,
    }
    nodes_name = f"{chip.name}:{copies}x{shape[0]}"
    return {
        **figures,
        **{key: (value, *[figures[key]] * len(shape)) for key, value in network.items()},
        "shape": (copies, *shape),
        "wrap": (False, *chip.wrap(shape)),
        "name": nodes_name if chip.is_gpu else f"{copies} x {figures['name']}",
    }


def possible_slices(chip: Chip, chips: int) -> list[tuple[Shape, int]]:
    """Each (shape, copies) that has `chips` chips, in the fewest slices or nodes that hold them."""
    if chip.is_gpu:
        nodes, gpus = _nodes_and_gpus(chip, (chips,), 1)
        return [((gpus,), nodes)]
    sizes = [chips] if chips <= chip.most_chips else reversed(chip.chip_counts())
    for size in sizes:
        if chips % size == 0 and (shapes := chip.shapes_of(size)):
            return [(shape, chips // size) for shape in shapes]
    nearest = " or ".join(
        f"{count} ({format_shape(chip.shapes_of(count)[0])})"
        for count in _nearest_counts(chip, chips)
    )
    raise InvalidValueError(f"no {chip.name} slice has {chips} chips: the nearest have {nearest}")


def divided_shapes(chip: Chip, chips: int, copies: int) -> list[Shape]:
    """Each shape of which `copies` slices or nodes have `chips` chips in all."""
    each, rest = divmod(chips, copies)
    if not rest and (shapes := chip.shapes_of(each)):
        return shapes
    unit = "node" if chip.is_gpu else "slice"
    problem = "they do not divide evenly" if rest else f"no {unit} has {each:,}"
    counts = [chips // size for size in reversed(chip.chip_counts()) if chips % size == 0]
    totals = [copies * size for size in _nearest_counts(chip, chips / copies)]
    ways = [f"{key}={_either(x)}" for key, x in (("slices", counts), ("chips", totals)) if x]
    raise InvalidValueError(
        f"{chips:,} {chip.name} chips in all cannot be {copies:,} {unit}{'s' * (copies > 1)}, "
        f"since {problem}: use {', or else '.join(ways)}"
    )


def _either(counts: list[int]) -> str:
    *others, last = map(str, counts)
    return f"{', '.join(others)} or {last}" if others else last


def _forms(text: str) -> str:
    """How to write a name, with examples only of the chip that `text` begins with, if any."""
    starts = [text[: end.start()] for end in re.finditer(rf":|{_DASH}\d+(?:x|$)|$", text)]
    chip = next(filter(None, map(known_chip, starts)), None) or nearest_chip(text)
    if chip is None:
        return (
            "Write chip:shape ('CHIP:4x4x4'), a cloud name ('CHIP-64'), several slices "
            f"('2 x CHIP-64') or a plain ring ('ring:8'). {presets_sentence(text)}"
        )
    short = chip.name.partition("-")[2]
    if chip.is_gpu:
        return f"Write chip:shape ('{chip.name}:2x8', two nodes), or count GPUs ('{short}-16')"
    whole = f"{chip.name}:{format_shape(chip.shapes_of(64)[0])}"
    return (
        f"Write chip:shape ('{whole}'), a cloud name ('{short}-{64 * chip.named_per_chip}'), "
        f"or several slices ('2 x {whole}')"
    )


def _nodes_and_gpus(chip: Chip, shape: Shape, copies: int) -> tuple[int, int]:
    full = chip.most_chips
    if len(shape) == 1 and shape[0] % full == 0:
        return copies * shape[0] // full, full
    if len(shape) <= 2 and shape[-1] <= full:
        return copies * math.prod(shape[:-1]), shape[-1]
    nodes = math.prod(shape) / full
    counts = sorted({max(math.floor(nodes), 1), math.ceil(nodes)})
    raise InvalidValueError(
        f"a {chip.name} machine is nodes x GPUs, with at most {full} GPUs a node, so "
        f"{format_shape(shape)} is not one: the nearest are "
        + " and ".join(f"'{chip.name}:{count}x{full}'" for count in counts)
    )


def _default_shape(chip: Chip, family: str, number: int) -> Shape:
    """The slice that the cloud name `family-number` stands for."""
    chips, rest = divmod(number, chip.named_per_chip)
    if not rest and (shapes := chip.shapes_of(chips)):
        return shapes[0]
    nearest = " and ".join(
        f"'{family}-{count * chip.named_per_chip}' ({format_shape(chip.shapes_of(count)[0])})"
        for count in _nearest_counts(chip, number / chip.named_per_chip)
    )
    unit = "cores, two a chip" if chip.named_per_chip > 1 else "chips"
    raise InvalidValueError(
        f"there is no slice '{family}-{number}' (the number counts {unit}). "
        f"Nearest: {nearest}.{_advice_on_size(chip, chips)}"
    )


def _check_slice(chip: Chip, shape: Shape) -> None:
    chips = math.prod(shape)
    if sorted(shape) in map(sorted, chip.shapes_of(chips)):
        return
    nearest = [s for count in _nearest_counts(chip, chips) for s in chip.shapes_of(count)[:3]]
    problem = f"there is no {chip.name} slice of shape {format_shape(shape)}"
    if len(shape) != chip.rank:
        problem = f"a {chip.name} slice has {chip.rank} axes, but {format_shape(shape)} does not"
    raise InvalidValueError(
        f"{problem}. Nearest: {', '.join(repr(f'{chip.name}:{format_shape(s)}') for s in nearest)}."
        f"{_advice_on_size(chip, chips)} For a shape that is not on offer, use Machine(shape, ...)."
    )


def _nearest_counts(chip: Chip, chips: float) -> list[int]:
    """The slice sizes on either side of `chips`, or itself if it is one."""
    counts = chip.chip_counts()
    below, above = [n for n in counts if n <= chips], [n for n in counts if n >= chips]
    return sorted({*below[-1:], *above[:1]})


def _advice_on_size(chip: Chip, chips: int) -> str:
    if chips <= chip.most_chips:
        return ""
    largest = format_shape(chip.shapes_of(chip.most_chips)[0])
    copies = math.ceil(chips / chip.most_chips)
    return f" More chips take several slices, as in '{copies} x {chip.name}:{largest}'."
