"""`module:function` as a model: runs the user's code, and says where in it an error arose."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torusplan.commands.found_model import Model, check_applies, choices, freedom
from torusplan.planner.base.errors import InvalidTypeError, InvalidValueError, PlanError
from torusplan.planner.base.validation import suggestion

# The keywords of `plan_sharding` that describe the program. The flags give the others.
_OPTIONS = (
    "state_argnums",
    "donate_argnums",
    "static_argnums",
    "static_argnames",
    "kwargs",
    "while_trips",
    "pins",
    "tokens",
    "names",
    "recompute",
    "offload",
    "pipeline",
)
_CONTRACT = "it must return (step, args), (step, args, options) or nodes"
_SETTING_OF = {"batch_size": "batch", "seq_len": "length"}
_WAYS_OUT = {
    "checkpoint": ": add one, or return the option recompute=False to plan the step as written",
    "microbatches": ": add one, and give it to tp.microbatched as the count",
}
_MOST_MESSAGE_CHARACTERS = 2000


class OwnCodeError(PlanError):
    """The user's own code raised an exception, which is this one's cause."""


def load(module_name: str, function_name: str, given: Mapping[str, Any]) -> Model:
    """Call a function of a module or file, with the settings that were given as its keywords."""
    name = f"{module_name}:{function_name}"
    function: Any = _import(module_name)
    file = getattr(function, "__file__", None) or ""
    for attribute in function_name.split("."):
        if not hasattr(function, attribute):
            public = [x for x in dir(function) if not x.startswith("_")]
            hint = suggestion(attribute, public)
            raise InvalidValueError(f"{module_name} has no function {function_name!r}.{hint}")
        function = getattr(function, attribute)
    if not callable(function):
        raise InvalidTypeError(f"{name} is a {type(function).__name__}, not a function")
    signature = _signature(name, function)
    takes = {x: _SETTING_OF.get(x, x) for x in signature.parameters}
    keywords = _keywords(name, signature, takes, given)
    with blaming(file, always=True):
        returned = function(**keywords)
    program, args, own = _read_result(name, returned)
    options = {**freedom(given), **own}
    if "offload" in given.keys() - keywords:  # The function never saw that flag.
        options["offload"] = given["offload"]
    call = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
    notes = (f"Model: {name}({call}).", choices(options))
    return Model(program, args, options, given, notes, own_file=file, takes={*takes.values()})


@contextlib.contextmanager
def blaming(file: str | None, always: bool = False) -> Iterator[None]:
    """Turn an exception into an `OwnCodeError`, if it came through the user's code, or `always`.

    Their code is `file`, and whatever is not installed. With no `file` they have none.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [(frame.filename, frame.lineno) for frame in frames]
        if isinstance(error, SyntaxError) and error.filename:
            places.append((error.filename, error.lineno))
        own = [f"{path}:{line}" for path, line in places if path == file or _is_own(path)]
        # A step that is only a library's function has no frame of the user's.
        is_traced = any(Path(path).match("frontend/tracing.py") for path, _ in places)
        if file is None or not (own or always or (is_traced and not isinstance(error, PlanError))):
            raise
        where = own[-1].removeprefix(os.getcwd() + os.sep) if own else "your model"
        message = error.msg if isinstance(error, SyntaxError) else str(error).strip()
        raise OwnCodeError(
            f"{where}: {type(error).__name__}: {message:.{_MOST_MESSAGE_CHARACTERS}}"
        ) from error


def _is_own(path: str) -> bool:
    packages = ("torusplan", "torusplan.planner", "torusplan.runtime", "torusplan.models")
    ours = [x for name in packages for x in getattr(sys.modules.get(name), "__path__", ())]
    folders = [*ours, sysconfig.get_path("stdlib")]
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return (
        os.path.isfile(path)
        and not is_installed
        and not any(map(Path(path).is_relative_to, folders))
    )


def _import(name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    if name.endswith(".py"):
        return _import_file(Path(os.path.abspath(os.path.expanduser(name))))
    if not all(part.isidentifier() for part in name.split(".")):
        raise InvalidValueError(f"{name!r} is neither a module's name nor a .py file")
    with blaming("", always=True):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # It exists, and imports something that does not.
    hint = suggestion(name, (module.name for module in pkgutil.iter_modules([os.getcwd()])))
    raise InvalidValueError(f"there is no module {name!r}, installed or in this folder.{hint}")


def _import_file(file: Path) -> Any:
    """Import a file beside its neighbours, as `python file.py` would, but not as `__main__`."""
    if not os.path.isfile(file):
        hint = suggestion(file.name, (other.name for other in file.parent.glob("*.py")))
        raise InvalidValueError(f"there is no file {file}.{hint}")
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
        return sys.modules[file.stem]
    name = f"_{file.stem}_model" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with blaming(str(file), always=True):
            spec.loader.exec_module(module)
    except OwnCodeError:
        del sys.modules[name]
        raise
    return module


def _signature(name: str, function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:
        raise InvalidTypeError(f"{name} is not a Python function: {_CONTRACT}") from None


def _keywords(
    name: str, signature: inspect.Signature, takes: Mapping[str, str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Each setting, under the name that the function has for it. The planner heeds `offload`."""
    for key, value in given.items():
        why = f"which has no parameter {{!r}}{_WAYS_OUT.get(key, '')}"
        check_applies({key: value}, (*takes.values(), "offload"), name, why)
    keywords = {x: given[key] for key in given for x in takes if takes[x] == key}
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise InvalidValueError(
            f"cannot call {name}{signature}: {error}. It is given only flags such as --batch and "
            f"--length, by keyword. It is not the step itself: {_CONTRACT}"
        ) from None
    return keywords


def _read_result(name: str, returned: Any) -> tuple[Any, tuple[Any, ...], Mapping[str, Any]]:
    import jax

    from torusplan.planner.nodes.node import Node

    is_call = isinstance(returned, tuple | list) and len(returned) in (2, 3)
    if is_call and callable(returned[0]):
        step, args = returned[:2]
        options = returned[2] if len(returned) == 3 else {}
        # A named tuple is more likely one argument, such as a state, than all of them.
        if type(args) not in (tuple, list) or not isinstance(options, Mapping):
            raise InvalidTypeError(
                f"{name} returned {_kinds(returned)}, but args must be a tuple and options a dict, "
                "as in `return step, (state, batch), {'donate_argnums': 0}`"
            )
        _check_call(name, step, args, options)
        return step, tuple(args), options
    leaves = jax.tree.leaves(returned)
    if leaves and all(isinstance(leaf, Node) for leaf in leaves):
        return returned, (), {}
    raise InvalidTypeError(f"{name} returned {_kinds(returned)}, but {_CONTRACT}")


def _check_call(name: str, step: Any, args: Any, options: Mapping[str, Any]) -> None:
    for key in options:
        if key not in _OPTIONS:
            raise InvalidValueError(
                f"{name} returned the option {key!r}.{suggestion(key, _OPTIONS)} It may return "
                f"{', '.join(_OPTIONS)}; flags give the rest"
            )
    if inspect.isfunction(step) and isinstance(kwargs := options.get("kwargs") or {}, Mapping):
        try:
            inspect.signature(step, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidValueError(
                f"{name} returned {len(args)} argument(s) for "
                f"{step.__name__}{inspect.signature(step)}: {error}"
            ) from None


def _kinds(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(type(part).__name__ for part in value[:6])})"
    return "None" if value is None else f"a {type(value).__name__}"
