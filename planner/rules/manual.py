"""A user's own `shard_map`: its layouts are as written, so only its arithmetic is counted."""

import math
from typing import Any

import numpy as np
from jax.extend.core import jaxprs_in_params

from torusplan.planner.compat import is_recomputation, open_jaxpr
from torusplan.planner.graph.ir import Literal, Op, Region
from torusplan.planner.graph.kernel import kernel_p
from torusplan.planner.rules import contractions
from torusplan.planner.rules.opaque import whole
from torusplan.planner.rules.rule import Rule, RuleMaker, Work


def _shard_map(op: Op) -> Rule:
    """`flops` are one device's. Only devices that are given different shards add model FLOPs."""
    manual = op.params["manual"]
    flops, model_flops = _work(op.params["jaxpr"], manual.while_trips)
    return whole(op, Work.MATMUL, flops, local=None, model_flops=model_flops * manual.shards)


def _work(jaxpr: Any, while_trips: int) -> tuple[float, float]:
    """All the FLOPs, and the model FLOPs. Of a `cond`, the longest branch counts."""
    total = np.zeros(2)
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        name = eqn.primitive.name
        inner = [_work(x, while_trips) for x in jaxprs_in_params(eqn.params)]
        trips = eqn.params["length"] if name == "scan" else while_trips if name == "while" else 1
        parts = [max(inner)] if name == "cond" else inner or [_of_primitive(eqn)]
        total += np.sum(parts, axis=0) * trips * (1, not is_recomputation(eqn))
    return float(total[0]), float(total[1])


def _of_primitive(eqn: Any) -> tuple[float, float]:
    name = eqn.primitive.name
    if name == kernel_p.name:
        return (eqn.params["kernel"].flops,) * 2
    if name not in contractions.RULES:
        return sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars), 0
    op = Op(name, [Literal(None, x.aval.dtype, x.aval.shape) for x in eqn.invars], Region(), "")
    op.params = eqn.params
    op.add_result(eqn.outvars[0].aval)
    rule = contractions.RULES[name](op)
    return rule.flops, rule.useful_flops


RULES: dict[str, RuleMaker] = {"shard_map": _shard_map}
