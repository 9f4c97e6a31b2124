"""All that a report says, as plain data. docs/reports.md describes its JSON.

Saved plans hold one, so a field that is added later needs a default.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import cattrs

from torusplan.planner.hardware.compiler_options import CompilerOptions
from torusplan.planner.ir.stages import ONE_BY_ONE, Stages, Timetable
from torusplan.planner.pipelining.choices import Pipeline, Trial
from torusplan.planner.solver import IlpSummary
from torusplan.reports.pictures import Pictures

Names = tuple[str, ...]
Spec = tuple[Names, ...]
"""The names of the mesh axes that split each dimension."""
Treatment = Literal["kept", "offloaded", "recomputed"]


@dataclass(frozen=True)
class Figures:
    """Predictions for one call, per device. `mfu` is None without matrix products.

    The step is the compute, the exposed communication and the exposed transfers. `fits` covers the
    host's memory too.
    """

    fits: bool
    step_seconds: float
    compute_seconds: float
    communication_seconds: float
    exposed_seconds: float
    ring_communication_seconds: float
    peak_bytes: int
    flops: float
    model_flops: float
    mfu: float | None
    host_bytes: int = 0
    transfer_seconds: float = 0.0
    exposed_transfer_seconds: float = 0.0


@dataclass(frozen=True)
class Baseline:
    """A textbook scheme on the same mesh. `differences` put the plan's side of each first."""

    scheme: str
    predicted: Figures
    differences: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tokens:
    """The tokens of one step, and their predicted rate.

    `counted` is the argument whose ids were counted, or None if the caller gave the count.
    """

    count: int
    counted: str | None
    per_second: float
    per_second_per_device: float


@dataclass(frozen=True)
class Serving:
    """What a user of a served model would see, predicted.

    Attributes:
        prompts: How many are prefilled together, each of `prompt_tokens`.
        first_token_seconds: The time of that prefill, or None if none was found to fit.
        next_token_seconds: The time of a decoding step, if the plan is for one.
    """

    prompts: int
    prompt_tokens: int
    first_token_seconds: float | None
    next_token_seconds: float | None = None


@dataclass(frozen=True)
class Accuracy:
    """The lowest and highest errors of predicted step times, in `cases` checks on the same chip.

    Attributes:
        basis: Whether the true times are "measured" or "compiler-estimated"; None with no checks.
        left_out_percent: For a chip that was fitted to those cases, with each left out of the fit.
        about: What the cases are, or why there are none.
    """

    basis: str | None = None
    cases: int = 0
    error_percent: tuple[int, int] | None = None
    left_out_percent: tuple[int, int] | None = None
    about: str = ""


@dataclass(frozen=True)
class Scheme:
    """What kind of plan this is: in a few words, and in a sentence or two for each mesh axis."""

    name: str
    axes: tuple[str, ...]


@dataclass(frozen=True)
class Search:
    """The solver's summary, and a time that no plan on this machine can beat."""

    gap: float
    restrictions: tuple[str, ...]
    timed_out: bool
    floor_seconds: float
    bound_seconds: float | None = None
    ilp: IlpSummary | None = None


@dataclass(frozen=True)
class Tensor:
    """A leaf of the arguments, or one of the results that is not state."""

    path: str
    role: Literal["argument", "result"]
    dtype: str
    shape: tuple[int, ...]
    spec: Spec
    bytes_per_device: int
    on_host: bool = False

    @property
    def type(self) -> str:
        """As in `float32[8,128]`."""
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Collectives:
    """Alike collectives. `bytes` is one run's larger buffer; the times cover all `count` runs."""

    kind: str
    axes: Names
    bytes: int
    count: int
    seconds: float
    ring_seconds: float
    source: str
    tensors: tuple[str, ...]


@dataclass(frozen=True)
class Replicated:
    """`count` alike tensors, of which every device along `axes` holds the same part."""

    name: str
    type: str
    count: int
    axes: Names
    copies: int
    bytes_per_device: int
    reason: str


@dataclass(frozen=True)
class SolvedMesh:
    """A mesh that the search tried. Its figures are None if nothing fitted."""

    mesh: tuple[tuple[str, int], ...]
    step_seconds: float | None
    peak_bytes: int | None


@dataclass(frozen=True)
class Kernel:
    """Kernels of one name. The figures are a device's, for all `count` runs.

    `priced_by` says how the FLOPs were found, and is None if they could not be.
    """

    name: str
    source: str
    priced_by: str | None
    count: int
    flops: float
    seconds: float


@dataclass(frozen=True)
class Constraints:
    """The program's own sharding constraints, which the plan keeps.

    Attributes:
        places: Each source line, with how many are there.
        binding: The same for those that a faster plan would break.
        ignored: The best plan that was found without them, which is on `ignored_mesh`.
    """

    count: int
    places: tuple[tuple[str, int], ...]
    binding: tuple[tuple[str, int], ...]
    ignored: Figures
    ignored_mesh: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Activations:
    """Alike values of the forward pass, and how the backward pass comes by them.

    Attributes:
        what: The op that makes them, or a few words.
        names: Those that `checkpoint_name` gave them.
        scan: The line of the scan that they are in, and `layers` its first and last row.
        bytes_per_device: What they all take of a device, or of its share of the host's memory.
        seconds: The compute of recomputing them, or the transfers, hidden or not, in one step.
        made_from: For values that wait and have no name, those that light ops make them from.
    """

    treatment: Treatment
    what: str
    names: Names
    source: str
    scan: str | None = None
    layers: tuple[int, int] | None = None
    bytes_per_device: int = 0
    seconds: float = 0.0
    made_from: Names = ()

    @property
    def label(self) -> str:
        """Their names in quotes, or else `what`."""
        sources = " and ".join(f'"{name}"' for name in self.made_from)
        unnamed = f"{self.what} of {sources}" if 0 < len(self.made_from) <= 2 else self.what
        return " = ".join(f'"{name}"' for name in self.names) or unnamed


@dataclass(frozen=True)
class Microbatches:
    """The planner's count of parts for `rows` indices of dimension `axis`."""

    source: str
    count: int
    rows: int
    axis: int


@dataclass(frozen=True)
class Keeping:
    """What is kept, recomputed and offloaded, and whether the planner was to choose the last two.

    `leaf_transfer_seconds` is for the arguments and results that live in host memory.
    """

    recompute: bool
    offload: bool
    activations: tuple[Activations, ...]
    leaf_transfer_seconds: float
    microbatches: tuple[Microbatches, ...]


@dataclass(frozen=True)
class TradeOff:
    """The plan, or an estimate for its layouts with other values recomputed and offloaded."""

    peak_bytes: int
    host_bytes: int
    step_seconds: float
    is_plan: bool = False


@dataclass(frozen=True)
class Staged:
    """A plan's pipeline, with its predicted costs for one step.

    Attributes:
        holds_ends: Whether the head runs on the last stage, and not on the whole mesh.
        ticks: Those of one pass, of which a stage is idle in `idle_share`.
        slots: For how many ticks' activations a stage has room; 0 with no backward pass.
        permute_seconds: Passing microbatches between stages.
        other_seconds: All other collectives that cross the stages' axis.
    """

    stages: int
    axis: str
    microbatches: int
    repeats: int
    schedule: str
    layers: int
    padding_layers: int
    unrolled: bool
    holds_ends: bool
    ticks: int
    idle_share: float
    bubble_seconds: float
    slots: int
    permute_seconds: float
    exposed_permute_seconds: float
    other_seconds: float
    exposed_other_seconds: float

    @property
    def timetable(self) -> Timetable:
        """Its axis is numbered 0, which changes no tick."""
        stages = Stages(self.stages, 0, self.repeats, self.schedule == ONE_BY_ONE)
        return Timetable(stages, self.microbatches, self.layers)

    def __str__(self) -> str:
        return str(Pipeline(self.stages, self.axis, self.microbatches, self.repeats, self.schedule))


@dataclass(frozen=True)
class Pipelining:
    """The pipeline that was `chosen`, if any was. `reason` follows "because"."""

    reason: str
    trials: tuple[Trial, ...]
    chosen: Staged | None


@dataclass(frozen=True)
class Compiler:
    """The options that the predictions assume, and the line that sets them at start-up."""

    platform: str
    options: dict[str, Any]
    environment: str

    @classmethod
    def of(cls, options: CompilerOptions) -> "Compiler":
        """The record of a plan's options."""
        return cls(options.platform, dict(options), options.environment)


@dataclass(frozen=True)
class Summary:
    """A whole report."""

    fingerprint: str
    machine: str
    mesh: tuple[tuple[str, int], ...]
    memory_limit_bytes: int
    device_memory_bytes: int
    predicted: Figures
    baselines: tuple[Baseline, ...]
    scheme: Scheme
    search: Search
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    collectives: tuple[Collectives, ...]
    replicated: tuple[Replicated, ...]
    meshes: tuple[SolvedMesh, ...]
    device_usable_bytes: int | None = None  # None in a report that does not record it.
    memory_setting: str = ""  # The environment variable that gives a program more.
    warnings: tuple[str, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    constraints: Constraints | None = None
    tokens: Tokens | None = None
    accuracy: Accuracy | None = None
    host_memory_bytes: int | None = None  # One device's share.
    keeping: Keeping | None = None
    frontier: tuple[TradeOff, ...] = ()
    compiler: Compiler | None = None
    pictures: Pictures | None = field(default=None, compare=False, repr=False)
    serving: Serving | None = None
    pipelining: Pipelining | None = None

    @property
    def staged(self) -> Staged | None:
        """The plan's pipeline, if it has one."""
        return self.pipelining.chosen if self.pipelining else None

    @property
    def num_devices(self) -> int:
        """Devices in the mesh."""
        return math.prod(size for _, size in self.mesh)

    @property
    def floor_gap(self) -> float:
        """The share of the step that a plan on any mesh could save, at most."""
        step_seconds = self.predicted.step_seconds
        return max(0.0, 1 - self.search.floor_seconds / step_seconds) if step_seconds else 0.0


def _finite(value: Any, _: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number")
    return float(value)


def _text(value: Any, _: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r:.60} is not text")
    return value


_converter = cattrs.Converter()
_converter.register_structure_hook(float, _finite)
_converter.register_structure_hook(str, _text)


def to_data(record: object) -> dict[str, Any]:
    """A dataclass as JSON data."""
    return dict(_converter.unstructure(record))


def summary_from_data(data: Any) -> Summary:
    """The summary that `to_data` made.

    Where it records no bound, its gap is in the solver's own costs, so the floor's replaces it.
    """
    summary = _converter.structure(data, Summary)
    if summary.search.bound_seconds is None:
        return replace(summary, search=replace(summary.search, gap=summary.floor_gap))
    return summary
