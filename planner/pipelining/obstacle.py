"""Why a program cannot be pipelined."""

from torusplan.planner.base.errors import InvalidValueError


class ObstacleError(InvalidValueError):
    """Its text ends the sentence "It is not pipelined, because ..."."""
