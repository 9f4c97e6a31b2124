"""The physical machine: identical chips on a grid whose axes are rings, lines or switches."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torusplan.planner.base.errors import InvalidTypeError, InvalidValueError
from torusplan.planner.base.units import format_bytes, format_seconds, format_shape, parse_bytes
from torusplan.planner.base.validation import (
    check_device_count,
    checked_count,
    checked_figure,
    checked_shape,
)
from torusplan.planner.hardware.chips import GPU_SHARE, V5P, find_chip
from torusplan.planner.hardware.keywords import FILE_SUFFIXES, opened, read_keywords
from torusplan.planner.hardware.presets import (
    HOP_SECONDS,
    divided_shapes,
    named_figures,
    possible_slices,
    slice_figures,
)

KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute")

_T = TypeVar("_T")


class Link(NamedTuple):
    """What joins the chips along one physical axis. `bandwidth` is the nominal one."""

    bandwidth: float
    latency: float
    wraps: bool = False
    switch: bool = False
    efficiency: float = 1.0

    @property
    def achieved_bandwidth(self) -> float:
        """The bytes per second that a large collective gets."""
        return self.bandwidth * self.efficiency


@dataclass(frozen=True, init=False)
class Machine:
    """Identical chips on a grid. Figures are per chip, in SI units, and default to TPU v5p's.

    Use `Machine.parse("tpu-v5e:8x16")` for a preset, and `dataclasses.replace` to vary one.
    `wrap`, `switch` and the figures of links take one value, or one per axis.

    Attributes:
        shape: Chips along each physical axis.
        wrap: Whether each axis is a ring or an open line. A switch is neither.
        flops: Peak bf16 operations per second.
        memory_bytes: Memory capacity; text such as "16GiB" is accepted.
        memory_bandwidth: Bytes per second to and from memory.
        link_bandwidth: Bytes per second over one link, one way.
        hop_latency: Seconds to cross one link.
        launch_latency: Seconds to start one collective.
        devices_per_chip: JAX devices that divide a chip evenly and share its links.
        name: A label for reports.
        switch: Whether a switch joins the chips of an axis, each by one link, in place of a torus.
        link_efficiency: The share of `link_bandwidth` that large collectives reach.
        matrix_tile: The side of the matrix unit, to which a matmul's dimensions are padded.
        int8_flops: Peak 8-bit operations per second, or None if they equal `flops`.
        matmul_efficiency: The share of `flops` that large matrix products reach.
        memory_efficiency: The share of `memory_bandwidth` that ops reach.
        vector_flops: Operations per second outside matrix products, or None if they equal `flops`.
        combined_bytes: The size up to which the compiler merges independent all-reduces, which
            then share one latency; or None to charge each its own.
        chip: The preset family, such as "tpu-v5p", or None. It replaces v5p as the default of
            `flops`, `memory_bytes`, `memory_bandwidth` and `link_bandwidth`.
        usable_bytes: What a program gets of `memory_bytes`, or None for what it gets by default:
            see `device_usable_bytes`.
        attention_efficiency: The share of `flops` that attention kernels reach, or None if it
            equals `matmul_efficiency`.
        host_memory_bytes: One chip's share of its host's memory, or None for that of `chip`.
        host_bandwidth: Bytes per second to or from that memory, or None for that of `chip`.
        asynchronous: The kinds of collective that run beside compute, such as "all_gather"; or
            None for those of `chip`, and with no `chip` for all of them.
    """

    shape: tuple[int, ...]
    wrap: tuple[bool, ...]
    flops: float
    memory_bytes: int
    memory_bandwidth: float
    link_bandwidth: float | tuple[float, ...]
    hop_latency: float | tuple[float, ...]
    launch_latency: float
    devices_per_chip: int
    name: str
    switch: bool | tuple[bool, ...]
    link_efficiency: float | tuple[float, ...]
    matrix_tile: int
    int8_flops: float | None
    matmul_efficiency: float
    memory_efficiency: float
    vector_flops: float | None
    combined_bytes: int | None
    chip: str | None
    usable_bytes: int | None
    attention_efficiency: float | None
    host_memory_bytes: int | None
    host_bandwidth: float | None
    asynchronous: tuple[str, ...] | None

    def __init__(
        self,
        shape: Sequence[int],
        wrap: bool | Sequence[bool] = True,
        flops: float | None = None,
        memory_bytes: int | float | str | None = None,
        memory_bandwidth: float | None = None,
        link_bandwidth: float | Sequence[float] | None = None,
        hop_latency: float | Sequence[float] = HOP_SECONDS,
        launch_latency: float = V5P.launch_latency,
        devices_per_chip: int = 1,
        name: str = "custom",
        *,
        switch: bool | Sequence[bool] = False,
        link_efficiency: float | Sequence[float] = 1.0,
        matrix_tile: int = 1,
        int8_flops: float | None = None,
        matmul_efficiency: float = 1.0,
        memory_efficiency: float = 1.0,
        vector_flops: float | None = None,
        combined_bytes: int | str | None = None,
        chip: str | None = None,
        usable_bytes: int | float | str | None = None,
        attention_efficiency: float | None = None,
        host_memory_bytes: int | float | str | None = None,
        host_bandwidth: float | None = None,
        asynchronous: Iterable[str] | None = None,
    ) -> None:
        shape = checked_shape(shape, "a machine's shape")
        family = V5P if chip is None else find_chip(chip)
        flops = family.flops if flops is None else flops
        memory_bytes = family.memory_bytes if memory_bytes is None else memory_bytes
        memory_bandwidth = family.memory_bandwidth if memory_bandwidth is None else memory_bandwidth
        link_bandwidth = family.link_bandwidth if link_bandwidth is None else link_bandwidth
        switches = _each(_per_axis(switch, "switch", shape, _checked_flag), shape)
        wraps = _each(_per_axis(wrap, "wrap", shape, _checked_flag), shape)
        vars(self).update(
            shape=shape,
            wrap=tuple(w and not s for w, s in zip(wraps, switches, strict=True)),
            flops=checked_figure(flops, "flops"),
            memory_bytes=_checked_size(memory_bytes, "memory_bytes"),
            memory_bandwidth=checked_figure(memory_bandwidth, "memory_bandwidth"),
            link_bandwidth=_per_axis(link_bandwidth, "link_bandwidth", shape, checked_figure),
            hop_latency=_per_axis(hop_latency, "hop_latency", shape, _checked_seconds),
            launch_latency=_checked_seconds(launch_latency, "launch_latency"),
            devices_per_chip=checked_count(devices_per_chip, "devices_per_chip"),
            name=str(name),
            switch=switches if len(set(switches)) > 1 else switches[0],
            link_efficiency=_per_axis(link_efficiency, "link_efficiency", shape, _checked_share),
            matrix_tile=checked_count(matrix_tile, "matrix_tile"),
            int8_flops=_optional(checked_figure, int8_flops, "int8_flops"),
            matmul_efficiency=_checked_share(matmul_efficiency, "matmul_efficiency"),
            memory_efficiency=_checked_share(memory_efficiency, "memory_efficiency"),
            vector_flops=_optional(checked_figure, vector_flops, "vector_flops"),
            combined_bytes=None if combined_bytes is None else parse_bytes(combined_bytes),
            chip=None if chip is None else family.name,
            usable_bytes=_optional(_checked_size, usable_bytes, "usable_bytes"),
            attention_efficiency=_optional(
                _checked_share, attention_efficiency, "attention_efficiency"
            ),
            host_memory_bytes=_optional(_checked_size, host_memory_bytes, "host_memory_bytes"),
            host_bandwidth=_optional(checked_figure, host_bandwidth, "host_bandwidth"),
            asynchronous=_optional(_checked_kinds, asynchronous, "asynchronous"),
        )
        check_device_count(self.grid, f"a machine of {format_shape(shape)} chips")

    @classmethod
    def parse(cls, name: str | os.PathLike[str]) -> "Machine":
        """The machine with this name, or in this file. Slices that do not exist are refused.

        For example "tpu-v5p:4x4x8" (the shape counts chips), "v5p-256" (a cloud name),
        "2 x tpu-v5e:16x16" (two slices), "gpu-h100:4x8" (four nodes), "ring:8" or "lab.toml".
        A file that names no chip and leaves out a figure gives a warning of what was assumed.
        """
        if isinstance(name, os.PathLike) or (
            isinstance(name, str) and name.lower().endswith(FILE_SUFFIXES)
        ):
            with opened(name) as data:
                machine = cls(**read_keywords(data, KEYS))
            assumed = _left_out(machine, data)
            vars(machine).update(_assumed=assumed and f"{os.fspath(name)} {assumed}")
            if assumed and machine.chip is None:  # A preset's figures are ones that the file chose.
                warnings.warn(machine.assumed, stacklevel=2)
            return machine
        return cls(**named_figures(name))

    @property
    def assumed(self) -> str:
        """A sentence on the figures that the machine's file left out, or ""."""
        return str(vars(self).get("_assumed", ""))

    @functools.cached_property
    def links(self) -> tuple[Link, ...]:
        """The figures of each physical axis."""
        figures: tuple[Any, ...] = (
            self.link_bandwidth,
            self.hop_latency,
            self.wrap,
            self.switch,
            self.link_efficiency,
        )
        return tuple(map(Link, *(_each(figure, self.shape) for figure in figures)))

    @property
    def num_chips(self) -> int:
        """Chips in the machine."""
        return math.prod(self.shape)

    @property
    def num_devices(self) -> int:
        """JAX devices in the machine."""
        return self.num_chips * self.devices_per_chip

    @property
    def grid(self) -> tuple[int, ...]:
        """`shape`, then one more axis that counts the devices within a chip."""
        return (*self.shape, self.devices_per_chip)

    @property
    def device_flops(self) -> float:
        """One JAX device's share of `flops`."""
        return self.flops / self.devices_per_chip

    @property
    def device_vector_flops(self) -> float:
        """One JAX device's share of `vector_flops`."""
        return (self.vector_flops or self.flops) / self.devices_per_chip

    @property
    def device_memory_bytes(self) -> int:
        """One JAX device's share of `memory_bytes`."""
        return self.memory_bytes // self.devices_per_chip

    @property
    def device_usable_bytes(self) -> int:
        """The memory that a program gets on one JAX device, and so the default `memory_limit`.

        Unless `usable_bytes` says, that is 75% of a GPU, what the compiler allows on a TPU of the
        preset's size, and otherwise all of it.
        """
        usable = self.memory_bytes
        if self.chip is not None:
            family = find_chip(self.chip)
            if self.memory_bytes == family.memory_bytes:
                usable = family.usable_bytes
            elif family.is_gpu:
                usable = math.ceil(GPU_SHARE * self.memory_bytes)
        if self.usable_bytes is not None:
            usable = min(self.usable_bytes, max(self.memory_bytes, usable))
        return usable // self.devices_per_chip

    @property
    def device_memory_bandwidth(self) -> float:
        """One JAX device's share of `memory_bandwidth`."""
        return self.memory_bandwidth / self.devices_per_chip

    @property
    def device_host_bytes(self) -> int:
        """One JAX device's share of `host_memory_bytes`. With no `chip`, a v5p's is assumed."""
        nbytes = self.host_memory_bytes or find_chip(self.chip or V5P.name).host_memory_bytes
        return nbytes // self.devices_per_chip

    @functools.cached_property
    def device_host_bandwidth(self) -> float:
        """One JAX device's share of `host_bandwidth`. With no `chip`, a v5p's is assumed."""
        rate = self.host_bandwidth or find_chip(self.chip or V5P.name).host_bandwidth
        return rate / self.devices_per_chip

    @functools.cached_property
    def is_tpu(self) -> bool:
        """Whether the TPU compiler's rewrites apply."""
        return self.chip is not None and not find_chip(self.chip).is_gpu

    def __str__(self) -> str:
        devices = f" of {self.devices_per_chip} devices" if self.devices_per_chip > 1 else ""
        rates = [f"{link.bandwidth / 1e9:.4g}" for link in self.links]
        rate = " / ".join(rates) if len(set(rates)) > 1 else rates[0]
        return (
            f"{self.name} ({format_shape(self.shape)} chips{devices}, {_wiring(self.links)}; "
            f"{self.flops / 1e12:.4g} TFLOP/s and {format_bytes(self.memory_bytes)} a chip, "
            f"{rate} GB/s links)"
        )


KEYS = tuple(field.name for field in fields(Machine))
MachineLike = Machine | str | os.PathLike[str]


def as_machine(machine: MachineLike) -> Machine:
    """`machine`, or the preset or file that it names."""
    return machine if isinstance(machine, Machine) else Machine.parse(machine)


def slice_shapes(chip: str, chips: int, slices: int | None = None) -> list[Machine]:
    """Every possible machine of `chips` chips in all, the most compact first.

    The chips are divided among `slices` alike slices or nodes, or else among as few as possible.
    """
    family, chips = find_chip(chip), checked_count(chips, "the number of chips")
    if slices is None:
        found = possible_slices(family, chips)
    else:
        found = [(shape, slices) for shape in divided_shapes(family, chips, slices)]
    return [Machine(**slice_figures(family, shape, copies)) for shape, copies in found]


def assumed_machine(shape: Sequence[int]) -> Machine:
    """The machine of a mesh that names none: TPU v5p chips in the mesh's own shape.

    It wraps as a v5p slice does: on every axis if all sides are multiples of 4, or else on none.
    Sides of 1 are ignored, so that a trivial mesh axis changes no price.
    """
    shape = checked_shape(shape, "a mesh's shape")
    wraps = all(V5P.wrap(tuple(size for size in shape if size > 1)))
    return Machine(shape, wrap=wraps, name=f"assumed {V5P.name}")


def _left_out(machine: Machine, data: Mapping[str, Any]) -> str:
    """The end of a sentence, with the values of the figures that a file's `data` does not give."""

    def each(values: Iterable[str]) -> str:
        return " / ".join(dict.fromkeys(values))

    links = machine.links
    values = {
        "flops": f"{machine.flops / 1e12:.4g} TFLOP/s",
        "memory_bytes": format_bytes(machine.memory_bytes),
        "memory_bandwidth": f"{machine.memory_bandwidth / 1e9:.4g} GB/s",
    }
    if machine.num_devices > 1:
        values |= {
            "link_bandwidth": each(f"{link.bandwidth / 1e9:.4g} GB/s" for link in links),
            "hop_latency": each(format_seconds(link.latency) for link in links),
            "launch_latency": format_seconds(machine.launch_latency),
        }
    if any(size > 1 and not link.switch for size, link in zip(machine.shape, links, strict=True)):
        values["wrap"] = each(str(link.wraps).lower() for link in links if not link.switch)
    missing = ", ".join(f"{key} = {value}" for key, value in values.items() if key not in data)
    if not missing:
        return ""
    if machine.chip is not None:
        return f"takes these figures from the {machine.chip} preset: {missing}."
    return (
        f"leaves out figures, so a TPU v5p's were assumed: {missing}. Give them in the file, or "
        "name a preset there with the key chip."
    )


def _wiring(links: Sequence[Link]) -> str:
    if all(link.wraps for link in links):
        return "all axes wrap"
    if all(link.switch for link in links):
        return "switched"
    wrapped = ", ".join(str(axis) for axis, link in enumerate(links) if link.wraps)
    switched = ", ".join(str(axis) for axis, link in enumerate(links) if link.switch)
    wrap = f"wraparound on axis {wrapped}" if wrapped else "no wraparound"
    return f"a switch on axis {switched}, {wrap}" if switched else wrap


def _per_axis(
    value: object, what: str, shape: tuple[int, ...], check: Callable[[object, str], _T]
) -> _T | tuple[_T, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        return check(value, what)
    values = tuple(check(entry, what) for entry in value)
    if len(values) != len(shape):
        raise InvalidValueError(
            f"{what} has {len(values)} entries but the shape {shape} has {len(shape)} axes: "
            "give one value, or one per axis"
        )
    return values


def _each(value: _T | tuple[_T, ...], shape: tuple[int, ...]) -> tuple[_T, ...]:
    return value if isinstance(value, tuple) else (value,) * len(shape)


def _optional(check: Callable[[Any, str], _T], value: object, what: str) -> _T | None:
    return None if value is None else check(value, what)


def _checked_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidTypeError(f"{what} must be a bool, or one bool per axis, got {value!r}")
    return bool(value)


def _checked_kinds(value: object, what: str) -> tuple[str, ...]:
    among = f"a list of some of {', '.join(KINDS)}, or an empty one"
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InvalidTypeError(f"{what} must be {among}, got {value!r}")
    kinds = {str(kind).strip().lower().replace("-", "_") for kind in value}
    for unknown in sorted(kinds.difference(KINDS)):
        raise InvalidValueError(f"{what} must be {among}, but it has {unknown!r}")
    return tuple(kind for kind in KINDS if kind in kinds)


def _checked_size(value: int | float | str, what: str) -> int:
    if not isinstance(value, str):
        checked_figure(value, what)
    return parse_bytes(value)


def _checked_seconds(value: object, what: str) -> float:
    return checked_figure(value, what, allow_zero=True)


def _checked_share(value: object, what: str) -> float:
    share = checked_figure(value, what)
    if share > 1:
        raise InvalidValueError(f"{what} is a share of a peak rate, at most 1, got {value!r}")
    return share
