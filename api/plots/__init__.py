"""Pictures of plans and machines. Every figure in them is predicted.

Each function draws into the matplotlib `Axes` given as `ax=`, or else into a new figure, and
returns that `Axes`.
"""

from torusplan.plots._graph import graph
from torusplan.plots._links import link_traffic
from torusplan.plots._memory import frontier, memory_timeline
from torusplan.plots._ring import torus_vs_ring
from torusplan.plots._shards import shards
from torusplan.plots._stages import stages
from torusplan.plots._timeline import timeline
from torusplan.plots._times import scaling, time_breakdown

__all__ = [
    "frontier",
    "graph",
    "link_traffic",
    "memory_timeline",
    "scaling",
    "shards",
    "stages",
    "time_breakdown",
    "timeline",
    "torus_vs_ring",
]
