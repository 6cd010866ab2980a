"""What a label value means: source values on disk, classes inside the program."""

from collections.abc import Mapping, Sequence

import numpy as np

from segpilot.config.resolver import value_span
from segpilot.config.schema import Config, Labels
from segpilot.errors import DataError
from segpilot.text import listed

IGNORED = -1  # not 255, which can be a class
ROUNDING = 0.05


def not_whole(values: np.ndarray) -> np.ndarray:
    """Which values are too far from a whole number to be rounded to it."""
    with np.errstate(invalid="ignore"):
        return ~(np.abs(values - np.rint(values)) <= ROUNDING + 1e-6)


def allowed(num_classes: int) -> str:
    return "0 and 1" if num_classes == 2 else f"0 to {num_classes - 1}"


class LabelMap:
    def __init__(self, num_classes: int, labels: Labels) -> None:
        self.num_classes, self._labels = num_classes, labels
        self._spans = [(span, target) for key, target in labels.map.items() if (span := value_span(key))]

    @classmethod
    def of(cls, config: Config) -> "LabelMap":
        return cls(config.num_classes, config.labels)

    @property
    def ignores(self) -> bool:
        return self._labels.ignore is not None or "ignore" in (self._labels.others, *self._labels.map.values())

    def number_of(self, value: int) -> int | None:
        """What the map makes of a source value, in range or not. None if it is ignored."""
        listed_as = [target for (low, high), target in self._spans if low <= value <= high]
        target = listed_as[0] if listed_as else self._unlisted(value)
        return None if value == self._labels.ignore or isinstance(target, str) else target

    def _unlisted(self, value: int) -> int | str:
        by_name = len(self._spans) < len(self._labels.map)  # segments get their classes as they are read
        only_background = value == 0 and 0 not in self._labels.map.values()
        return value if self._labels.others is None or by_name or only_background else self._labels.others

    def class_of(self, value: int) -> int | None:
        """A class, IGNORED, or None for a value that is out of range."""
        number = self.number_of(value)
        return IGNORED if number is None else number if 0 <= number < self.num_classes else None

    def check(self, values: np.ndarray, file: object) -> None:
        """Raise as `apply` does, at less cost where all is well."""
        if values.dtype.kind == "f" or any(self.class_of(v) is None for v in _span_of(values)):
            self.apply(values, file)

    def apply(self, values: np.ndarray, file: object) -> np.ndarray:
        """Source values to classes, as int16. Raises DataError for any that has no class."""
        if values.dtype.kind == "f":
            if (faulty := not_whole(values)).any():
                found = _counted(*np.unique(values[faulty], return_counts=True))
                raise DataError(
                    "label-not-integer",
                    file,
                    f"the label holds {found}, but only the whole numbers {allowed(self.num_classes)} are "
                    "allowed. Resample masks with nearest-neighbour interpolation.",
                )
            values = np.rint(values).clip(-(2**31), 2**31 - 128).astype(np.int32)
        present = _span_of(values)
        table = np.array([-2 if (c := self.class_of(value)) is None else c for value in present], np.int16)
        if np.array_equal(table, present) and -2 not in table:
            return values.astype(np.int16, copy=False)
        from_zero = present[0] == 0 and present[-1] == len(present) - 1 and values.dtype != bool
        classes = table[values if from_zero else np.searchsorted(present, values)]
        if classes.min() < IGNORED:
            found = _counted(*np.unique(values[classes < IGNORED], return_counts=True))
            raise DataError(
                "label-out-of-range",
                file,
                f"the label holds {found}, but num_classes is {self.num_classes}, which allows "
                f"{allowed(self.num_classes)}. Correct num_classes, or map or ignore these values.",
            )
        return classes

    def source_values(self, voxels: Mapping[int, int] | None = None) -> list[int]:
        """For each class, the value that masks on disk hold: its commonest in `voxels`, else any."""
        commonest = sorted(voxels or {}, key=lambda value: -(voxels or {})[value])
        written = [0, *(low for (low, _), _ in self._spans), *range(self.num_classes)]
        values = {self.class_of(value): value for value in reversed([*commonest, *written])}
        return [values.get(number, number) for number in range(self.num_classes)]


def _span_of(values: np.ndarray) -> Sequence[int]:
    """Ascending whole numbers that include all of `values`."""
    low, high = int(values.min()), int(values.max())
    return range(low, high + 1) if high - low < 2**12 else np.unique(values).tolist()


def _counted(values: np.ndarray, counts: np.ndarray) -> str:
    shown = [f"{value:g} ({count:,} voxels)" for value, count in zip(values[:7], counts, strict=False)]
    return listed(shown + [f"{len(values) - 7:,} more values"] * (len(values) > 7))


def as_mask(classes: np.ndarray, source_values: list[int]) -> np.ndarray:
    """Classes back to source values, in the smallest type that viewers read."""
    table = np.array(source_values)
    fitting = (dtype for dtype in (np.uint8, np.int16, np.int32, np.int64) if (table.astype(dtype) == table).all())
    return table.astype(next(fitting))[classes]
