"""Traces a user's function of pytrees into a flat jaxpr."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.tree_util import SequenceKey

from torusplan.planner.errors import InvalidValueError
from torusplan.planner.graph.mutation import really_changed, replaced_attributes
from torusplan.planner.graph.trees import PYTHON_SCALARS, Tree, describe, join_keys
from torusplan.planner.hardware.mesh import DeviceMesh

_LOST_UPDATES = (
    "in place but does not return them, so a plan drops those changes, as jax.jit does: return "
    "the objects, and pass them to the next call."
)


@dataclass(frozen=True, eq=False)
class Traced:
    """A function, traced for one form of arguments.

    Attributes:
        jaxpr: Takes the argument leaves and returns the result leaves.
        arguments: The form of `(args, kwargs)`.
        results: The form of what the function returns.
        notes: What the report must say about the tracing.
    """

    jaxpr: Any
    arguments: Tree
    results: Tree
    notes: tuple[str, ...]


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    mesh: DeviceMesh,
    static: Collection[int | str] = (),
    names: Sequence[str] | None = None,
) -> Traced:
    """Trace `function(*args, **kwargs)`.

    Leaves that are not arrays are static, as are the arguments in `static` (positions or names).
    Python scalars are traced, unless the function needs their values or an Equinox module
    holds them.
    """
    labels = names or _argument_names(function, len(args))
    for name in static:
        if isinstance(name, str) and name not in (*labels, *kwargs):
            raise InvalidValueError(
                f"static_argnames has {name!r}, but the arguments are {[*labels, *kwargs]}"
            )

    def argument(keys: Any) -> tuple[int | str, str]:
        """The position or keyword of a leaf's argument, and its name."""
        return (keys[1].key,) * 2 if keys[0].idx else (keys[1].idx, labels[keys[1].idx])

    tree = (tuple(args), dict(kwargs))
    in_modules = _within_equinox_modules(tree)

    def is_declared_static(keys: Any, leaf: Any) -> bool:
        if type(leaf) in PYTHON_SCALARS and keys in in_modules:
            return True
        return any(name in static for name in argument(keys))

    # Scalars with one name in one argument, such as every layer's `heads`, are decided together.
    groups: dict[Hashable, list[Any]] = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        if type(leaf) in PYTHON_SCALARS and not is_declared_static(keys, leaf):
            named = [key for key in keys[2:] if not isinstance(key, SequenceKey)]
            groups.setdefault((argument(keys), tuple(named[-1:]), str(type(leaf))), []).append(keys)

    def path(keys: Any) -> str:
        return join_keys(argument(keys)[1], keys[2:])

    def attempt(fixed: Sequence[Hashable]) -> Traced:
        found = dict.fromkeys(keys for group in fixed for keys in groups[group])
        arguments, _ = describe(tree, path, lambda k, x: k in found or is_declared_static(k, x))
        listed = _some(list(map(path, found)))
        note = f"The function needs Python scalars' values, so these are static: {listed}."
        return _trace(function, arguments, mesh, (note,) if found else ())

    traced = _with_fewest_static(attempt, list(groups))
    for note in traced.notes:
        if note.endswith(_LOST_UPDATES):
            warnings.warn(note, stacklevel=2)
    return traced


def _with_fewest_static(
    attempt: Callable[[Sequence[Hashable]], Traced], groups: list[Hashable]
) -> Traced:
    """Trace with only those groups of Python scalars static that have to be.

    Code that needs a value fails on a tracer in any number of ways, so any error counts. A fault
    of the function's own is raised by the attempt that has them all static.
    """
    if groups:
        with contextlib.suppress(Exception):
            return attempt([])
    traced = attempt(groups)
    for group in list(groups):
        if fewer := [other for other in groups if other != group]:
            with contextlib.suppress(Exception):
                traced, groups = attempt(fewer), fewer
    return traced


def _within_equinox_modules(tree: Any) -> set[Any]:
    """The keys of their leaves.

    Equinox code tells weights from settings by whether they are arrays, so it would train a
    traced dropout rate.
    """
    module = getattr(sys.modules.get("equinox"), "Module", ())
    return {
        (*outer, *inner)
        for outer, node in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, module))
        if isinstance(node, module)
        for inner, _ in jax.tree.leaves_with_path(node)
    }


def _trace(
    function: Callable[..., Any], arguments: Tree, mesh: DeviceMesh, notes: tuple[str, ...]
) -> Traced:
    forms: list[Tree] = []
    replaced: dict[str, Any] = {}
    root, taken = "out", {path.partition("/")[0] for path in arguments.paths}
    while root in taken:
        root += "_"

    def flat(*leaves: Any) -> list[Any]:
        args, kwargs = arguments.rebuild(leaves)
        results, arrays = describe(
            function(*args, **kwargs),
            lambda keys: join_keys(root, keys),
            lambda _, leaf: _is_static_argument(leaf, arguments),
        )
        forms[:] = [results]
        replaced.update(replaced_attributes((args, kwargs), arguments, leaves, arrays))
        return arrays

    def updates(*leaves: Any) -> list[Any]:
        flat(*leaves)
        return list(replaced.values())

    jaxpr, lost = _make_jaxpr(flat, arguments, mesh), []
    if replaced:
        lost = really_changed(_make_jaxpr(updates, arguments, mesh), arguments, list(replaced))
    if lost:
        notes += (f"The function changes {_some(lost)} {_LOST_UPDATES}",)
    return Traced(jaxpr, arguments, forms[0], notes)


def _make_jaxpr(flat: Callable[..., Any], arguments: Tree, mesh: DeviceMesh) -> Any:
    try:
        return jax.make_jaxpr(flat)(*arguments.leaves.values())
    except RuntimeError as error:
        if "non-empty mesh" not in str(error):
            raise
    # The function constrains by a bare PartitionSpec, which can only mean the plan's mesh.
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.make_jaxpr(flat)(*arguments.leaves.values())


def _is_static_argument(leaf: Any, arguments: Tree) -> bool:
    """Whether a result is a static scalar passing through, which must stay one to go in again."""
    return type(leaf) in PYTHON_SCALARS and any(leaf is x for x in arguments.static.values())


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` parameters; `args/0` and so on for a `*args`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names[:count], *(f"{rest}/{i}" for i in range(count - len(names)))]


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths[:4]) + (f" and {len(paths) - 4} more" if len(paths) > 4 else "")
