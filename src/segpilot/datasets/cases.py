"""A case and a data set, as every layout gives them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

MAX_CASES = 100_000
Part = Literal["training", "validation", "test"]
PART_WORDS: dict[str, Part] = {
    **dict.fromkeys(("train", "training", "tr"), "training"),
    **dict.fromkeys(("val", "valid", "validation", "va", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "ts"), "test"),
}


@dataclass(frozen=True)
class Case:
    name: str
    images: tuple[Path, ...]  # one file a channel, or one for all
    label: Path | None = None
    structures: dict[str, Path] = field(default_factory=dict)  # instead of a label: one mask each
    part: Part | None = None  # where the data set itself puts it
    patient: str | None = None

    @property
    def label_files(self) -> list[Path]:
        return [self.label] if self.label else list(self.structures.values())

    def is_among(self, names: Iterable[str]) -> bool:
        return any(name.casefold() in ("all", self.name.casefold()) for name in names)


@dataclass
class Dataset:
    cases: list[Case]
    value_names: dict[int, str] = field(default_factory=dict)  # by source value
    regions: dict[str, list[int]] = field(default_factory=dict)  # of source values
    ignore: int | None = None
    modality: list[str] | None = None
    folds: list[dict[str, list[str]]] = field(default_factory=list)  # nnU-Net's splits_final.json
    unpaired: list[Path] = field(default_factory=list)
    datalist: Path | None = None
    channels: list[str] = field(default_factory=list)  # the words that mark each channel's file


def with_unique_names(cases: Sequence[Case]) -> list[Case]:
    """Cases that share a name get the first folder that tells them apart in front of it, else a number."""
    namesakes: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        namesakes.setdefault(case.name.casefold(), []).append(index)
    names = [case.name for case in cases]
    for indices in namesakes.values():
        for folders in zip(*(reversed(cases[i].images[0].parent.parts) for i in indices), strict=False):
            if len(set(folders)) > 1:
                for index, folder in zip(indices, folders, strict=True):
                    names[index] = f"{folder}_{names[index]}"
                if len({names[index] for index in indices}) == len(indices):
                    break
    taken: Counter[str] = Counter()
    for index in range(len(names)):
        while taken[name := names[index].casefold()]:
            taken[name] += 1
            names[index] += f"_{taken[name]}"
        taken[name] = 1
    return [replace(case, name=name) for case, name in zip(cases, names, strict=True)]
