"""The ways in which a plan leaves for code that does not use torusplan."""

import gzip
from abc import ABC, abstractmethod
from collections.abc import Sequence

import jax

from torusplan.pasting.exporter import check_request, rules_of
from torusplan.pasting.no_pipelines import check_unpipelined
from torusplan.pasting.pasted import Rules
from torusplan.planner.base.files import FilePath, as_path, write_whole
from torusplan.planner.base.validation import checked_count
from torusplan.planner.program.planned import Planned
from torusplan.planner.search.rivals import Comparer
from torusplan.planner.solver.contest import write_problem
from torusplan.planner.solver.mps import write_mps
from torusplan.reports.summary import Baseline, Keeping
from torusplan.reports.trace_file import trace_text
from torusplan.runtime.executable import Executable
from torusplan.runtime.export import serialised, specs_text
from torusplan.source import Source, no_garbage_collection


class Exports(ABC):
    """The part of a `Plan` that exports it."""

    _source: Source
    _planned: Planned
    _executable: Executable
    _comparer: Comparer

    def export_specs(self, path: FilePath) -> None:
        """Write the mesh, `PartitionSpec`s, host leaves and compiler options, as .py or .json."""
        specs = self._executable.in_specs, self._executable.out_specs
        text = specs_text(as_path(path).suffix.lower(), self._source.traced, self._planned, *specs)
        write_whole(path, text.encode())

    def export_rules(self, path: FilePath | None = None, *, form: str | None = None) -> Rules:
        """Flax's rules, MaxText's settings and a checkpoint policy, with the gain that each keeps.

        Args:
            path: A `.py` file to write the text to.
            form: "flax", "maxtext" or "checkpoint". By default, each that suits the arguments' axis
                names. The policy comes with any form, if the planner chose what to keep.

        Returns:
            Python to paste, as a string that also has its values as attributes.

        Raises:
            PlanError: The plan has no such form, or is pipelined, which rules cannot express.
        """
        check_request(path, form)
        check_unpipelined(self._planned)
        with no_garbage_collection():
            keeping = self._keeping()
            rules = rules_of(self._source, self._planned, keeping, self._baselines, form)
        if path is not None:
            write_whole(path, rules.encode())
        return rules

    def export(
        self, path: FilePath | None = None, *, platforms: Sequence[str] | None = None
    ) -> jax.export.Exported:
        """The sharded program for `jax.export`, from flat array leaves to flat array leaves.

        That format has no place for `compiler_options`, so `export_specs` writes those.

        Args:
            path: Where to write it, for `jax.export.deserialize`.
            platforms: Such as `["tpu"]`; by default JAX's own. No such device is needed.
        """
        exported = self._executable.export(platforms)
        if path is not None:
            write_whole(path, serialised(exported))
        return exported

    def export_problem(self, path: FilePath) -> None:
        """Write what the solver was given; gzipped if `path` ends in `.gz`.

        A name that ends in `.mps` or `.mps.gz` gets an integer program, for any solver of those.
        Any other gets JSON, for `torusplan solve`, which has no room for a limit on host memory.
        The problem is that of the layouts, with what is recomputed and offloaded as in the plan.
        """
        is_mps = as_path(path).name.lower().endswith((".mps", ".mps.gz"))
        planned, prices = self._planned, self._comparer.prices
        problem = prices.problem(planned.limit_bytes, planned.hidden_price or 1.0)
        (write_mps if is_mps else write_problem)(problem, path)

    def export_trace(self, path: FilePath, *, max_events: int = 50_000) -> None:
        """Write one device's predicted timeline as JSON, which ui.perfetto.dev opens.

        Args:
            path: The file; gzipped if its name ends in `.gz`.
            max_events: To stay within this, loops show only their first trips, and one slice for
                the rest. Each shows at least one trip.
        """
        zipped, most = (
            as_path(path).suffix.lower() == ".gz",
            checked_count(max_events, "max_events"),
        )
        with no_garbage_collection():
            content = trace_text(self._planned, most).encode()
        write_whole(path, gzip.compress(content, 6, mtime=0) if zipped else content)

    @abstractmethod
    def _baselines(self) -> tuple[Baseline, ...]: ...

    @abstractmethod
    def _keeping(self) -> Keeping | None: ...
