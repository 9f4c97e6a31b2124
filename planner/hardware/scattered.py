"""What collectives cost groups that no spans describe, found by routing their messages.

Groups are rows of row-major positions on `Machine.grid`, and all run at once.
"""

import numpy as np
from numpy.typing import NDArray

from torusplan.planner.hardware import formulas
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.hardware.routing import Loads, Price, loads, route

_Ints = NDArray[np.int64]

# Routing this many takes about a tenth of a second.
_MOST_MESSAGES = 2**18
_NEIGHBOURS = np.array([1, -1])


def permute(machine: Machine, sources: _Ints, targets: _Ints) -> Price:
    """Each device of `sources` sends its buffer to the one at the same index of `targets`."""
    return formulas.messages(machine, _coords(machine, sources), _coords(machine, targets))


def all_gather(machine: Machine, groups: _Ints) -> Price:
    """A two-way ring through each group, in the mesh's order or the grid's, whichever is faster."""
    members = groups.shape[1]
    step = _shifted(machine, _faster_rings(machine, groups), _NEIGHBOURS)
    return Price(
        members // 2 * step.latency_seconds, (members - 1) / members / 2 * step.seconds_per_byte
    )


def all_to_all(machine: Machine, groups: _Ints) -> Price:
    """Every member sends a piece to every other; in large groups, to a fixed sample of them."""
    members = groups.shape[1]
    shifts = np.random.default_rng(0).permutation(np.arange(1, members))
    shifts = shifts[: max(_MOST_MESSAGES // groups.size, 1)]
    price = _shifted(machine, groups, shifts)
    pieces = (members - 1) / len(shifts)
    return Price(price.latency_seconds, price.seconds_per_byte * pieces / members)


def permute_loads(machine: Machine, sources: _Ints, targets: _Ints) -> Loads:
    """The buffers that `permute` puts on each link."""
    chips = (_coords(machine, ends)[:-1] for ends in (sources, targets))
    return loads(machine.shape, machine.links, *chips)


def all_gather_loads(machine: Machine, groups: _Ints) -> Loads:
    """The buffers that `all_gather` puts on each link."""
    members, rings = groups.shape[1], _faster_rings(machine, groups)
    each_way: float = (members - 1) / members / 2
    return each_way * permute_loads(machine, *_ends(rings, _NEIGHBOURS))


def all_to_all_loads(machine: Machine, groups: _Ints) -> Loads:
    """The buffers that `all_to_all` puts on each link, with every message routed."""
    members = groups.shape[1]
    batches = np.array_split(np.arange(members), 1 + members * groups.size // _MOST_MESSAGES)
    pieces = sum(permute_loads(machine, *_ends(groups, shifts)) for shifts in batches)
    return np.asarray(pieces / members)


def _faster_rings(machine: Machine, groups: _Ints) -> _Ints:
    orders = (groups, np.sort(groups))
    return min(orders, key=lambda rings: _shifted(machine, rings, _NEIGHBOURS).seconds_per_byte)


def _shifted(machine: Machine, groups: _Ints, shifts: _Ints) -> Price:
    chips = (_coords(machine, ends)[:-1] for ends in _ends(groups, shifts))
    return route(machine.shape, machine.links, *chips)


def _ends(groups: _Ints, shifts: _Ints) -> tuple[_Ints, _Ints]:
    """Every member sends one buffer to each member that is one of `shifts` places further on."""
    members = groups.shape[1]
    targets = groups[:, (np.arange(members)[:, None] + shifts) % members]
    return np.broadcast_to(groups[..., None], targets.shape), targets


def _coords(machine: Machine, positions: _Ints) -> _Ints:
    return np.array(np.unravel_index(positions.ravel(), machine.grid), np.int64)
