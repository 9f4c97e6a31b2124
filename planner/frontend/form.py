"""The ways in which a program may be restated, so that more of it can be split."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torusplan.planner.base.validation import checked_count
from torusplan.planner.ir.stages import Stages


class Form(NamedTuple):
    """How a program is restated. It computes the same, from and to arrays of the same shapes.

    Attributes:
        unfused: Whether a product whose result is cut into parts becomes one product for each.
        lengths: Pairs of a length, and the one that dimensions of that length are padded to.
        stages: Those that its layers run in, if it is pipelined.
    """

    unfused: bool = False
    lengths: tuple[tuple[int, int], ...] = ()
    stages: Stages | None = None

    @classmethod
    def from_data(cls, data: Mapping[str, Any] | None) -> "Form":
        """The form in a plan's settings, which have none for a program as it was written."""
        if data is None:
            return cls()
        pairs = (
            (checked_count(a, "a length"), checked_count(b, "a padded length"))
            for a, b in data["lengths"]
        )
        stages = Stages.from_data(data["stages"]) if "stages" in data else None
        return cls(bool(data["unfused"]), tuple((a, b) for a, b in pairs if a < b), stages)

    @property
    def unstaged(self) -> "Form":
        """The same with no pipeline."""
        return self._replace(stages=None)

    def to_data(self) -> dict[str, Any] | None:
        """What `from_data` reads."""
        data: dict[str, Any] = {"unfused": self.unfused, "lengths": list(map(list, self.lengths))}
        data |= {"stages": self.stages._asdict()} if self.stages else {}
        return data if any(self) else None

    def notes(self) -> list[str]:
        """What the report says of it."""
        padded = ", ".join(f"{length:,} to {padded:,}" for length, padded in self.lengths)
        sentences = (
            "Fused weights are multiplied part by part, so that each part can be split.",
            f"Inside the plan, dimensions are padded so that they divide ({padded}). The padding "
            "is priced, and arguments and results keep their shapes.",
        )
        return [sentence for sentence, holds in zip(sentences, self[:2], strict=True) if holds]

    def __str__(self) -> str:
        padded = [f"{length:,} padded to {padded:,}" for length, padded in self.lengths]
        staged = [str(self.stages)] if self.stages else []
        parts = ["fused weights apart"] * self.unfused + padded + staged
        return " and ".join(parts) or "as written"


AS_WRITTEN = Form()
