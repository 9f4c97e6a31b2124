"""An auto-sharding planner for JAX that models the physical torus.

Names load on first use, so that importing the package, or asking the command line for help,
does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torusplan import collectives as collectives
    from torusplan import ops as ops
    from torusplan import plots as plots
    from torusplan.loading import load_plan as load_plan
    from torusplan.plan import Plan as Plan
    from torusplan.planner.base.errors import InfeasibleError as InfeasibleError
    from torusplan.planner.base.errors import PlanError as PlanError
    from torusplan.planner.frontend.microbatches import microbatched as microbatched
    from torusplan.planner.hardware.classic import TorusCostModel as TorusCostModel
    from torusplan.planner.hardware.machine import Machine as Machine
    from torusplan.planner.hardware.mesh import DeviceMesh as DeviceMesh
    from torusplan.planner.hardware.spec import ShardingSpec as ShardingSpec
    from torusplan.planner.ir.kernel import kernel as kernel
    from torusplan.planner.pipelining.choices import Pipeline as Pipeline
    from torusplan.planning import plan_sharding as plan_sharding
    from torusplan.runtime.distributed.communicator import Communicator as Communicator
    from torusplan.runtime.topology import compile_only_devices as compile_only_devices
    from torusplan.slices import rank_slices as rank_slices

_HOMES = {
    "Communicator": "runtime.distributed.communicator",
    "DeviceMesh": "planner.hardware.mesh",
    "InfeasibleError": "planner.base.errors",
    "Machine": "planner.hardware.machine",
    "Pipeline": "planner.pipelining.choices",
    "Plan": "plan",
    "PlanError": "planner.base.errors",
    "ShardingSpec": "planner.hardware.spec",
    "TorusCostModel": "planner.hardware.classic",
    "compile_only_devices": "runtime.topology",
    "kernel": "planner.ir.kernel",
    "load_plan": "loading",
    "microbatched": "planner.frontend.microbatches",
    "plan_sharding": "planning",
    "rank_slices": "slices",
}
_MODULES = ("collectives", "ops", "plots")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"torusplan.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'torusplan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torusplan.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
