"""The facts of all cases beside the config: what every rule looks at."""

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from segpilot.config import Config
from segpilot.datasets.cases import Case, Dataset
from segpilot.preflight.findings import Culprit
from segpilot.preflight.renumbering import noisy_peak
from segpilot.preflight.scan.facts import CaseFacts, ValueFacts
from segpilot.volumes.labels import LabelMap


class Scanned(NamedTuple):
    case: Case
    facts: CaseFacts


@dataclass
class Survey:
    config: Config
    dataset: Dataset
    scanned: list[Scanned]
    value_names: dict[int, str] = field(default_factory=dict)  # the data set's own
    declared_names: list[str] | None = None  # class_names as the user wrote them

    @cached_property
    def label_map(self) -> LabelMap:
        return LabelMap.of(self.config)

    def label_is_image(self, facts: CaseFacts) -> bool:
        """Many values, which change from voxel to voxel, and are not just noise around two."""
        if any(fault.code == "label-is-image" for fault in facts.faults):
            return True
        many = len(facts.values) > max(32, self.config.num_classes + 1)
        voxels = {value: entry.voxels for value, entry in facts.values.items()}
        return many and facts.roughness > 0.6 and not noisy_peak(voxels)

    @cached_property
    def labelled(self) -> list[Scanned]:
        """The cases whose label values could be counted."""
        return [s for s in self.scanned if s.facts.values and not self.label_is_image(s.facts)]

    @cached_property
    def imaged(self) -> list[Scanned]:
        """The cases whose image could be read, and is no mask."""
        return [s for s in self.scanned if s.facts.channels and not self.label_is_image(s.facts)]

    @cached_property
    def voxels_by_file(self) -> list[Counter[int]]:
        return [Counter({value: entry.voxels for value, entry in f.values.items()}) for _, f in self.labelled]

    @cached_property
    def source_voxels(self) -> Counter[int]:
        return sum(self.voxels_by_file, Counter())

    @cached_property
    def class_of(self) -> dict[int, int | None]:
        return {value: self.label_map.class_of(value) for value in sorted(self.source_voxels)}

    @cached_property
    def numbering_holds(self) -> bool:
        """Most labels are in range. If not, what is said about classes would only echo that."""
        in_range = [all(self.class_of[value] is not None for value in file) for file in self.voxels_by_file]
        return 2 * sum(in_range) > len(in_range)

    def classes(self, facts: CaseFacts) -> dict[int, list[ValueFacts]]:
        found: dict[int, list[ValueFacts]] = {}
        for value, entry in facts.values.items():
            if (number := self.class_of.get(value)) is not None and number >= 0:
                found.setdefault(number, []).append(entry)
        return found

    def class_voxels(self, part: str | None = None) -> list[int]:
        voxels = [0] * self.config.num_classes
        for case, facts in self.labelled:
            for number, entries in self.classes(facts).items() if part in (None, case.part) else ():
                voxels[number] += sum(entry.voxels for entry in entries)
        return voxels

    def class_rows(self) -> list[tuple[str, int, int, int]]:
        """For each class: its name, the training and the validation cases that have it, and its voxels."""
        cases = Counter((number, case.part) for case, facts in self.labelled for number in self.classes(facts))
        return [
            (name, cases[number, "training"], cases[number, "validation"], voxels)
            for number, (name, voxels) in enumerate(zip(self.config.names, self.class_voxels(), strict=False))
        ]

    def named(self, number: int) -> str:
        return f"{number} ({self.config.class_names[number]})" if self.config.class_names else str(number)

    def culprit(self, case: Case | None, file: Path | str, detail: str = "", spot: list[int] | None = None) -> Culprit:
        path, root = _absolute(str(file)), _absolute(self.config.data.root)
        shown = path.relative_to(root) if path != root and path.is_relative_to(root) and self.scanned else file
        return Culprit(case, Path(shown).as_posix(), detail, spot)

    def label_of(self, case: Case, detail: str = "", spot: list[int] | None = None) -> Culprit:
        return self.culprit(case, case.label or case.label_files[0].parent, detail, spot)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(path))
