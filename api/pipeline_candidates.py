"""Lists the pipelines that a program could have, and loads it for one of them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torusplan.planner.frontend.form import AS_WRITTEN, Form
from torusplan.planner.frontend.microbatches import Counts, OpenCall, open_calls
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.hardware.network import Network
from torusplan.planner.hardware.placement import divisors
from torusplan.planner.ir.operations import Role, ShardMap
from torusplan.planner.ir.stages import Stages, Timetable
from torusplan.planner.pipelining.choices import Pipeline, described
from torusplan.planner.pipelining.layers import entering, microbatch_loop, ports_of
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.preparing import prepared
from torusplan.planner.pipelining.staging import staged
from torusplan.planner.search.choose import Terms
from torusplan.planner.search.stage_guesses import Guess, Guesser
from torusplan.planner.search.stage_meshes import on_machine, on_mesh
from torusplan.searching import kept_constraints
from torusplan.source import Source

_ANY_STAGES = Stages(size=2, axis=-1)
_MOST_COUNTS = 12


@dataclass(frozen=True)
class Candidates:
    """The pipelines of one program.

    Attributes:
        first: The program as it was first loaded.
        wanted: What the user fixed of them.
        load: Loads the program for a mesh, with counts of microbatches, in a form.
    """

    first: Source
    wanted: Pipeline
    load: Callable[[DeviceMesh, Counts, Form], Source]
    chooses_mesh: bool
    cost_model: str

    @functools.cached_property
    def is_mesh_free(self) -> bool:
        """A program's own shardings are written in the axes of one mesh."""
        graph = self.first.graph
        is_held = kept_constraints(self.first) or any(isinstance(x, ShardMap) for x in graph.ops)
        return self.chooses_mesh and not (is_held or graph.pins)

    def check_microbatched(self) -> None:
        """Raise an `ObstacleError` if there can be no loop of microbatches. It traces nothing."""
        if not self._open_calls:
            microbatch_loop(self.first.graph.root)

    def ranked(self, terms: Terms) -> list[Guess]:
        """The most promising first: the best for each schedule and each count of both kinds.

        Raises:
            ObstacleError: There is none.
        """
        (source, counts), wanted = self._probe, self.wanted
        graph = prepared(source.graph, _ANY_STAGES)
        staged(graph)  # An obstacle to every pipeline says more than an estimate would.
        guesser = Guesser(graph, source.mesh.priced_machine, source.freedom, terms)
        counts, layers = counts or [guesser.layers.loop.params["length"]], guesser.layers.count
        if wanted.microbatches not in (None, *counts):
            raise ObstacleError(f"its counts of microbatches can be {_listed(counts)} only")
        counts = [wanted.microbatches] if wanted.microbatches else _thinned(counts)
        guesses: list[Guess] = []
        for mesh, axis in self._meshes(layers):
            network = Network(mesh, self.cost_model)
            for stages in self._schedules(Stages(mesh.shape[axis], axis), guesser):
                guesses += [guesser.guess(network, Timetable(stages, x, layers)) for x in counts]
        if not guesses:
            raise ObstacleError(f"its {layers} layers allow no pipeline of {wanted}")
        best: dict[Pipeline, Guess] = {}
        for guess in sorted(guesses, key=lambda x: x.rank):
            best.setdefault(pipeline_of(guess)._replace(axis=None, repeats=None), guess)
        return list(best.values())

    def loaded(self, guess: Guess, like: Source, form: Form) -> Source:
        """The program in a pipeline. If its head cannot run on one stage, all share it.

        The counts inside a microbatch are those of `like`, and shrink with it.
        """
        table, counts = guess.timetable, tuple(like.settings.get("microbatches", ()))
        if self._probe[1]:
            inner = (max(1, x * counts[0] // table.microbatches) for x in counts[1:])
            counts = table.microbatches, *inner
        traced = functools.partial(self._traced, guess.network.mesh, counts)
        if table.stages.holds_ends:
            with contextlib.suppress(ObstacleError):
                return traced(form._replace(stages=table.stages))
        return traced(form._replace(stages=table.stages._replace(holds_ends=False)))

    @functools.cached_property
    def _open_calls(self) -> list[OpenCall]:
        calls = open_calls(self.first.traced.jaxpr)
        return [x for x in calls if not (x.depth or x.axis) and x.rows > 1]

    @functools.cached_property
    def _probe(self) -> tuple[Source, list[int]]:
        """The program with a loop for every call, and the counts that are open to the largest."""
        if not (calls := self._open_calls):
            return self.first, []
        fewest = math.lcm(*(divisors(x.rows)[1] for x in calls))
        source = self._traced(self.first.mesh, (fewest,), AS_WRITTEN)
        loop = microbatch_loop(source.graph.root)
        parts = [entering(x).shape[:2] for x in ports_of(loop, Role.SLICE)]
        own = (x.rows for x in calls if x.source == loop.source)
        rows = (x for x in own if (math.gcd(x, fewest), x // math.gcd(x, fewest)) in parts)
        return source, divisors(next(rows, 1))[1:]

    def _traced(self, mesh: DeviceMesh, counts: Counts, form: Form) -> Source:
        try:
            return self.load(mesh, counts, form)
        except ObstacleError:
            raise
        except Exception as error:  # The user's code may need more rows, and fail in any way.
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
            parts = f"with {counts[0]} microbatches" if counts else "in stages"
            raise ObstacleError(f"{parts} the step raises {cause}") from error

    def _meshes(self, layers: int) -> list[tuple[DeviceMesh, int]]:
        given, wanted = self.first.mesh, self.wanted
        every = list(on_machine(given.priced_machine)) if self.is_mesh_free else on_mesh(given)
        found = [
            (mesh, axis)
            for mesh, axis in every
            if wanted.stages in (None, mesh.shape[axis]) and wanted.axis in (None, mesh.names[axis])
        ]
        axes = sorted({f"{mesh.names[axis]} ({mesh.shape[axis]})" for mesh, axis in every})
        if not found:
            raise ObstacleError(f"the mesh axes that stages could lie on are: {_listed(axes)}")
        if not (found := [(mesh, axis) for mesh, axis in found if mesh.shape[axis] <= layers]):
            raise ObstacleError(f"its {layers} layers are fewer than the stages: {_listed(axes)}")
        return found

    def _schedules(self, plain: Stages, guesser: Guesser) -> Iterator[Stages]:
        """Unless they are fixed, the fewest repeats for each length of chunk."""
        wanted, most = self.wanted, math.ceil(guesser.layers.count / plain.size)
        repeats = {math.ceil(most / chunk) for chunk in range(1, most + 1)}
        if wanted.repeats:
            repeats = {wanted.repeats} if wanted.repeats <= guesser.layers.count else set()
        every = [plain._replace(repeats=x) for x in sorted(repeats)]
        every += [plain._replace(alternates=True)] * bool(guesser.layers.backward and 1 in repeats)
        return (x for x in every if wanted.schedule in (None, x.schedule))


def pipeline_of(guess: Guess) -> Pipeline:
    """As users name it."""
    return described(guess.timetable, guess.network.mesh.names)


def _thinned(counts: list[int]) -> list[int]:
    """Each at least half as large again as the last, from the smallest."""
    kept = counts[:1]
    for count in counts:
        kept += [count] * (2 * count >= 3 * kept[-1])
    return kept[:_MOST_COUNTS]


def _listed(items: list[int] | list[str]) -> str:
    return ", ".join(map(str, items)) or "none"
