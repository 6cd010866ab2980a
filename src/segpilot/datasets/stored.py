"""A stored run keeps its reading of a data set, whatever today's rules would make of that folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from segpilot.config.schema import Labels
from segpilot.datasets.cases import Case, Part
from segpilot.datasets.names import folded


@dataclass(frozen=True)
class StoredLayout:
    """What a run recorded about its data.

    Args:
        training: The names of its training cases, in its order, as split.json has them.
        validation: Likewise, of its validation cases.
        channels: The words that mark each channel's file, as the checkpoint's `channel_names` has them.
        labels: The `labels` section of its stored config, which says which masks it read.

    Example:
        stored = StoredLayout(["p1", "p2"], ["p3"], ["t1n", "t1c"], run_config.labels)
        report = preflight.check(config, stored=stored)
    """

    training: Sequence[str]
    validation: Sequence[str]
    channels: Sequence[str] = ()
    labels: Labels = field(default_factory=Labels)

    def cases_among(self, cases: Sequence[Case]) -> list[Case]:
        """The run's cases that are there, each in its part, and in the run's order."""
        by_name = {folded(case.name): case for case in cases}
        parts: dict[Part, Sequence[str]] = {"training": self.training, "validation": self.validation}
        found = []
        for part, names in parts.items():
            for name in names:
                if folded(name) in by_name:
                    found.append(replace(by_name[folded(name)], name=name, part=part))
        return found
