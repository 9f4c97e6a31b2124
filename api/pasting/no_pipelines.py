"""Refuses to export rules for a pipelined plan, and says what can be done in their place."""

from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.hardware.mesh import outer_axes
from torusplan.planner.hardware.network import Network
from torusplan.planner.ir.stages import Timetable
from torusplan.planner.program.planned import Planned


def check_unpipelined(plan: Planned) -> None:
    """Pasted rules would split the weights by stage but run no stages, which is far slower."""
    if staging := plan.graph.staging:
        raise InvalidValueError(
            f"the plan is a pipeline ({plan.pipeline}), which sharding rules cannot express. "
            "plan.export writes the whole program, with its pipeline. For rules, plan again with "
            f"pipeline=False (--no-pipeline). {_for_maxtext(staging.timetable, plan.network)}"
        )


def _for_maxtext(table: Timetable, network: Network) -> str:
    stages = table.stages
    if table.places > table.layers or table.microbatches % stages.size:
        return "MaxText needs the stages to divide both the layers and the microbatches."
    outer = outer_axes(network.machine)
    levels = {"dcn" if x < outer else "ici" for x in network.physical_axes((stages.axis,))}
    if len(levels) > 1:
        return "These stages lie both within and between slices, so no MaxText settings are given."
    return (
        f"MaxText divides the layers and the batch alike with {max(levels, default='ici')}"
        f"_pipeline_parallelism={stages.size} num_layers_per_pipeline_stage={table.chunk} "
        f"num_pipeline_repeats={stages.repeats} num_pipeline_microbatches={table.microbatches}. "
        "It runs a schedule of its own, whose time and memory were not predicted."
    )
