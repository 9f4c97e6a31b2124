"""Devices that stand for a TPU slice, so that its compiler runs with no TPU attached."""

import glob
import importlib.util
import math
import os
from typing import Any

from jax.experimental import topologies

from torusplan.planner.errors import InvalidValueError, PlanError
from torusplan.planner.hardware.machine import MachineLike, as_machine
from torusplan.planner.units import format_shape

# libtpu asks the cloud's metadata service for whichever of these is not set.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5p-8",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_TPU_DEVICE_FILES = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
_MEGACORE = ("tpu-v4", "tpu-v5p")
_TOPOLOGY_NAMES = {"tpu-7x": "tpu7x"}


def compile_only_devices(machine: MachineLike) -> list[Any]:
    """Devices for `Plan.lower` and `Plan.audit` that compile for a TPU machine but run nothing.

    They need the `tpu` extra. On a host with no TPU, this sets the environment variables that keep
    libtpu off the network; start Python with `JAX_PLATFORMS=cpu`, so that JAX does not load it
    first.

    Example:
        `plan.audit(compile_only_devices(plan.mesh.machine))`
    """
    machine = as_machine(machine)
    if not machine.is_tpu or machine.chip is None:
        raise InvalidValueError(
            f"only TPU presets have compile-only devices, but the machine is {machine}: "
            "name one such as 'tpu-v5p:4x4x4'"
        )
    if importlib.util.find_spec("libtpu") is None:
        raise PlanError("compiling for a TPU needs libtpu: install torusplan with its [tpu] extra")
    if not any(map(glob.glob, _TPU_DEVICE_FILES)):
        os.environ.update({name: os.environ.get(name, value) for name, value in _OFFLINE.items()})
    torus = [axis for axis, link in enumerate(machine.links) if not link.switch]
    shape = [machine.shape[axis] for axis in torus]
    padding = 3 - len(shape)
    family = _TOPOLOGY_NAMES.get(machine.chip, machine.chip.removeprefix("tpu-"))
    name = f"{family}:{format_shape(shape)}"
    try:
        # Without `wrap` and the chip's configuration, the compiler picks slower collectives.
        topology = topologies.get_topology_desc(
            platform="tpu",
            topology_name=name,
            chip_config_name="megacore" if machine.chip in _MEGACORE else "default",
            chips_per_host_bounds=(*(min(2, size) for size in shape[:2]), 1),
            num_slices=machine.num_chips // math.prod(shape),
            wrap=(*(machine.wrap[axis] for axis in torus), *[False] * padding),
        )
    except RuntimeError as error:
        raise PlanError(f"libtpu cannot describe {machine.name} as {name}: {error}") from None
    return list(topology.devices)
