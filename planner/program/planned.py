"""The plan as data: a program, its predicted costs, and how near the optimum it is."""

from dataclasses import dataclass

from torusplan.planner.hardware.compiler_options import CompilerOptions, Overlap, assumed_options
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.hardware.network import Network
from torusplan.planner.ir.graph import Graph
from torusplan.planner.pipelining.choices import Pipeline, Verdict, described
from torusplan.planner.program.estimate import Collective, Cost
from torusplan.planner.program.instructions import Program
from torusplan.planner.solver import IlpSummary

SCHEDULE_AS_CHOSEN = (
    "splits are even, ops keep their order, and what is recomputed and offloaded is as chosen"
)
"""The restriction that marks a plan whose schedule the planner chose."""


@dataclass(frozen=True)
class SolverSummary:
    """How the search went.

    Attributes:
        gap: The share of the predicted step that the best candidate could save, at most.
        restrictions: What the candidates, and so the gap and the bound, leave out.
        timed_out: Whether `time_limit` cut the search short, so that another run may differ.
        bound_seconds: A predicted step that no candidate within the memory limit can beat. It is
            None for a saved plan that records none, whose `gap` is from its report's floor.
        ilp: The size and status of the integer program that OR-Tools solved last for this plan. It
            is None for a saved plan that records none.
    """

    gap: float
    restrictions: tuple[str, ...]
    timed_out: bool
    bound_seconds: float | None = None
    ilp: IlpSummary | None = None


@dataclass(frozen=True)
class Alternative:
    """A mesh that the search solved. Its figures are None if no plan fitted on it."""

    mesh: DeviceMesh
    step_seconds: float | None
    peak_bytes: int | None


@dataclass(frozen=True, eq=False)
class Planned:
    """All that running a plan and reporting on it need.

    Attributes:
        hidden_price: What the solver paid for a second that compute may hide; None if none may.
        alternatives: The meshes that were solved, this one first, if the mesh was searched for.
        time_limit_seconds: That of the search, which saving keeps to as well.
        was_free_to_move: Whether only the program's own constraints fixed the mesh.
        pipelining: Why it is pipelined or is not, if a pipeline was considered.
    """

    graph: Graph
    network: Network
    program: Program
    cost: Cost
    collectives: list[Collective]
    limit_bytes: int
    solver: SolverSummary
    hidden_price: float | None = None
    alternatives: tuple[Alternative, ...] = ()
    time_limit_seconds: float | None = None
    was_free_to_move: bool = False
    pipelining: Verdict | None = None

    @property
    def pipeline(self) -> Pipeline | None:
        """That which its layers run in, if any."""
        staging = self.graph.staging
        return described(staging.timetable, self.network.mesh.names) if staging else None

    @property
    def fits(self) -> bool:
        """Whether the peaks are within the limit and the host's memory."""
        return self.has_room_for(self.cost)

    def has_room_for(self, cost: Cost) -> bool:
        """Whether a program of this cost would fit in the plan's place."""
        fits_host = cost.host_bytes <= self.network.machine.device_host_bytes
        return fits_host and cost.peak_bytes <= self.limit_bytes

    @property
    def overlaps(self) -> bool:
        """Whether collectives were allowed to run beside compute."""
        return self.hidden_price is not None

    @property
    def compiler_options(self) -> CompilerOptions:
        """Those that the costs assume."""
        return assumed_options(self.network.mesh, self.overlap)

    @property
    def overlap(self) -> Overlap:
        """Who decides what runs beside compute."""
        return Overlap.of(self.overlaps, self.program.is_ordered)
