"""The plan as data: a program, its predicted costs, and how near the optimum it is."""

from dataclasses import dataclass

from torusplan.planner.estimate import Collective, Cost
from torusplan.planner.graph.graph import Graph
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.hardware.network import Network
from torusplan.planner.program import Program


@dataclass(frozen=True)
class SolverSummary:
    """How the search went.

    Attributes:
        gap: The proven relative distance from the best plan among the candidates, in the
            time that the solver minimised.
        restrictions: How the candidates were narrowed in ways that are not exact.
        timed_out: Whether `time_limit` cut the search short, so that another run may differ.
    """

    gap: float
    restrictions: tuple[str, ...]
    timed_out: bool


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
        alternatives: The meshes that were solved, the best first, if the mesh was searched for.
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

    @property
    def overlaps(self) -> bool:
        """Whether collectives were allowed to run beside compute."""
        return self.hidden_price is not None
