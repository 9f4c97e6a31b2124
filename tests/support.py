"""Helpers that force splitting: at toy sizes the true optimum is to replicate everything."""

import importlib.util
from pathlib import Path

import jax
import numpy as np

import torusplan as tp
from torusplan.planner.analysis.analyser import analyse
from torusplan.planner.frontend.form import Form
from torusplan.planner.search.choose import realise
from torusplan.planner.search.pricing import price_space
from torusplan.planner.search.space import make_space
from torusplan.planner.solver import Edge, Problem, solve

HAS_GPU_COMPILER = importlib.util.find_spec("jax_cuda12_plugin") is not None


def slow_mesh(*shape, names=("a", "b", "c"), **figures):
    """A mesh of chips so slow that splitting any arithmetic pays."""
    machine = tp.Machine(shape, **{"flops": 1e5, **figures})
    return tp.DeviceMesh(shape, names[: len(shape)], machine)


def with_solution(plan, solution):
    old = plan._planned
    return tp.Plan(
        plan._source, realise(old.space, solution, old.limit_bytes, old.hidden_price), ""
    )


def random_plan(plan, seed):
    """A legal plan for the same program, with every decision taken at random."""
    problem = price_space(plan._planned.space).problem(None)
    rng = np.random.default_rng(seed)
    costs = [np.where(np.isinf(c), np.inf, rng.random(len(c))) for c in problem.costs]
    forbidding = [e for e in problem.edges if np.isinf(e.costs).any()]
    edges = [Edge(e.nodes, np.where(np.isinf(e.costs), np.inf, 0.0)) for e in forbidding]
    return with_solution(plan, solve(Problem(costs, edges)))


def following(plan, variant, **axes):
    """The best plan whose kernels all follow a variant, with these mesh axes for their labels."""
    space, masks = plan._planned.space, {}
    for op, rule in space.analysis.rules.items():
        if rule.variants:
            wanted = variant, tuple(axes.get(label, ()) for label in rule.labels)
            every = space.options[op].strategies.all
            masks[space.nodes[op]] = np.array([(x.variant, x.axes) == wanted for x in every])
    assert masks and all(x.any() for x in masks.values())
    return with_solution(plan, solve(price_space(space).only(masks).problem(None)))


def in_form(plan, lengths=(), unfused=False, stages=None):
    """The best plan of the same program, restated whether or not that pays."""
    form = Form(unfused, tuple(dict(lengths).items()), stages)
    source, old = plan._source.in_form(form), plan._planned
    space = make_space(analyse(source.graph), old.network)
    solution = solve(price_space(space).problem(None))
    return tp.Plan(source, realise(space, solution, old.limit_bytes, old.hidden_price), "")


def distinct(*shape, dtype="float32", seed=0):
    """An array with no two elements alike, so that a misplaced shard shows."""
    size = int(np.prod(shape))
    order = np.random.default_rng([seed, size]).permutation(size).reshape(shape)
    if np.issubdtype(jax.numpy.dtype(dtype), np.integer):
        return order.astype(dtype)
    return np.asarray((order + 0.5) / max(size, 1) * 2 - 0.9).astype(jax.numpy.dtype(dtype))


def compiled_flops(plan):
    """Per device, as XLA counts them: a loop's body once."""
    return plan._executable.compiled.cost_analysis()["flops"]


def ops_without_a_rule(plan):
    return {op.name for op, rule in plan._planned.space.analysis.rules.items() if not rule.known}


def script_from_docs(page, title, folder):
    """Write the block that a page shows as a file of this name."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    script = folder / title
    script.write_text(text.split(f'```python title="{title}"\n')[1].split("```")[0])
    return script
