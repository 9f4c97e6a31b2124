"""Names a value by the argument that it is a form of, or by the state that it updates."""

from collections.abc import Iterator

from torusplan.planner.analysis.analyser import Analysis
from torusplan.planner.ir.graph import across_boundary
from torusplan.planner.ir.operations import AddRow, Leave, Op, Role, TakeRow, Value
from torusplan.planner.rules.rule import Work

UPDATE = "update of "


def forms_of_arguments(analysis: Analysis) -> dict[Value, str]:
    """The path of the argument that each value is a cast, a view or one layer's row of."""
    graph = analysis.graph
    paths = {op.results[0]: path for path, op in graph.arguments.items()}
    for op in graph.ops:
        before = list(_same_data(op, analysis))
        if len(before) == len(op.results) == 1 and before[0] in paths:
            paths[op.results[0]] = paths[before[0]]
    return paths


def updates_of_state(analysis: Analysis) -> dict[Value, str]:
    """The path of the state that each value flows into element by element, as a gradient does.

    Of several, it is the one that is finished last: a weight, and not its moments.
    """
    reached: dict[Value, tuple[int, str]] = {}
    for path, op in analysis.graph.arguments.items():
        for result in op.port.results if op.port else ():
            reached[result.tensor] = result.tensor.producer.id, path
    for op in reversed(analysis.graph.ops):
        if onward := [reached[value] for value in op.results if value in reached]:
            for value in _same_data(op, analysis):
                reached[value] = max(*onward, reached.get(value, onward[0]))
    return {value: path for value, (_, path) in reached.items()}


def _same_data(op: Op, analysis: Analysis) -> Iterator[Value]:
    """The values whose elements become an op's result one for one."""
    if op.name == "concatenate" and all(isinstance(x.producer, Leave) for _, x in op.values()):
        yield from (x for _, x in op.values())  # The rows of a scan that is in parts.
    elif isinstance(op, TakeRow | AddRow):  # Their last operand only numbers the rows.
        yield from (x for i, x in op.values() if i < len(op.operands) - 1)
    elif op.port is None:
        if len(op.results) == 1 and analysis.rules[op].work is not Work.MATMUL:
            yield from (x for _, x in op.values() if x.size == op.results[0].size)
    elif isinstance(op, Leave) or op.port.role is not Role.CARRY:
        yield from (feeder.tensor for feeder in across_boundary(op))
