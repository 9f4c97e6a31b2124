"""Released names and arguments keep working. To record new ones: `python` this file."""

import importlib
import inspect
import re
from pathlib import Path

import torusplan as tp

RECORD = Path(__file__).parents[1] / "fixtures" / "public_names.txt"
MANUAL = Path(__file__).parents[2] / "docs" / "api.md"
MODULES = ["", ".cli", ".collectives", ".ops", ".plots"]
MODULES += [f".models.{name}" for name in ("from_nodes", "mlp", "resnet", "transformer")]


def facts():
    """A line for each name, and one for each argument with its place and default."""
    documented = set(re.findall(r"`(\w+)", MANUAL.read_text(encoding="utf-8")))
    for suffix in MODULES:
        module = importlib.import_module(f"torusplan{suffix}")
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_made_for_users = name in ("Plan", "Node", "Variable") or name.endswith("Error")
            yield from [path] if is_made_for_users else signature(path, thing)
            for member in dir(thing) if inspect.isclass(thing) and not suffix else ():
                if member in documented:
                    yield from signature(f"{path}.{member}", getattr(thing, member))


def signature(path, thing):
    yield path
    if callable(thing):
        for place, x in enumerate(inspect.signature(thing).parameters.values()):
            where = "keyword" if x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD) else place
            yield f"{path}({x.replace(annotation=x.empty)}) {where}"


def test_every_recorded_name_and_argument_is_there_and_none_is_unrecorded():
    assert set(RECORD.read_text(encoding="utf-8").splitlines()) == set(facts())


def test_the_manual_lists_the_package_and_the_plan():
    words = set(re.findall(r"`(\w+)", MANUAL.read_text(encoding="utf-8")))
    options = [*inspect.signature(tp.plan_sharding).parameters][2:]
    assert words >= {*tp.__all__, *options, *(x for x in dir(tp.Plan) if x[0] != "_")}


if __name__ == "__main__":
    with RECORD.open("a+", encoding="utf-8") as record:  # A released line is never removed.
        record.seek(0)
        known = set(record.read().splitlines())
        record.writelines(f"{fact}\n" for fact in facts() if fact not in known)
