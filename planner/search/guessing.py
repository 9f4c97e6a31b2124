"""Chooses a schedule as if every tensor were split evenly, which takes no search for layouts."""

from typing import NamedTuple

from torusplan.planner.analysis.analyser import analyse
from torusplan.planner.hardware.compiler import habits_of
from torusplan.planner.keeping.schedule import Schedule
from torusplan.planner.search.least_memory import LeastMemory
from torusplan.planner.search.menu import Menu, joined, under
from torusplan.planner.search.roofline import Roofline
from torusplan.planner.solver import solve

_LIKELY_SHARE = 0.85  # Of the limit. The rest is for what is gathered, and for the heap's gaps.
_NOTABLE = 0.98


class Guess(NamedTuple):
    """A schedule, with the seconds that it adds to the fastest one, and its peak."""

    schedule: Schedule
    added_seconds: float
    peak_bytes: int


class Outlook(NamedTuple):
    """How a program is likely to fare under a limit. The lesser of two is the more promising.

    Attributes:
        excess_bytes: How far the leanest schedule is from fitting, with some room to spare.
        added_seconds: What recomputation and offloading will cost, rounded so that near ones tie.
        fastest_bytes: The peak with neither.
        least_bytes: That with all of both.
    """

    excess_bytes: int
    added_seconds: float
    fastest_bytes: int
    least_bytes: int

    def gains_on(self, other: "Outlook") -> bool:
        """Whether it is notably nearer to fitting, or faster, or leaner at its fastest."""
        return any(new < _NOTABLE * old for new, old in zip(self[:3], other[:3], strict=True))


def guess(menu: Menu, limit_bytes: float, in_parts: bool = False) -> Guess:
    """The fastest schedule within a limit, or else the leanest. Scans may be `in_parts`."""
    offer, machine = menu.even_offer, menu.machine
    offer = offer if in_parts else offer.uniform()
    memories = (LeastMemory(menu.running, on_host) for on_host in (False, True))
    profiles = [memory.even_profile(machine.num_devices) for memory in memories]
    if not menu:
        return Guess(Schedule(), 0.0, int(profiles[0].max()))
    found = solve(offer.beside(profiles, (int(limit_bytes), machine.device_host_bytes)))
    options = offer.picked(found.choices)
    peak_bytes = offer.peak_bytes(options, profiles[0])
    return Guess(joined(options), found.cost - offer.least_seconds, peak_bytes)


def leanest_bytes(menu: Menu) -> int:
    """The peak under the leanest schedule, with what its recomputations hold while they run."""
    analyses = [menu.running]
    if any(schedule := guess(menu, 0).schedule):
        analyses.append(analyse(under(menu.graph, schedule), habits_of(menu.machine)))
    return min(int(LeastMemory(x).even_profile(menu.machine.num_devices).max()) for x in analyses)


def first_schedule(menu: Menu, limit_bytes: int) -> Schedule:
    """One to compare meshes under, which is likely to fit."""
    return guess(menu, _LIKELY_SHARE * limit_bytes).schedule


def outlook_of(menu: Menu, limit_bytes: int) -> Outlook:
    """For choosing between forms of one program."""
    likely = guess(menu, _LIKELY_SHARE * limit_bytes, in_parts=True)
    leanest, fastest = guess(menu, 0), guess(menu, 2**60)
    excess_bytes = max(0, leanest.peak_bytes - int((_LIKELY_SHARE if menu else 1) * limit_bytes))
    unit = 0.01 * Roofline(menu.analysis, menu.machine).least_seconds(any_schedule=True)
    unit = float(f"{unit:.3g}")  # The same for every form.
    added_seconds = unit and unit * round(likely.added_seconds / unit)
    return Outlook(excess_bytes, added_seconds, fastest.peak_bytes, leanest.peak_bytes)
