"""Means that leave out what wasn't scored, and their bootstrap intervals."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
SEED = 0  # fixed, so that the same scores always give the same intervals


@dataclass(frozen=True)
class Interval:
    """A 95% confidence interval."""

    low: float
    high: float

    @classmethod
    def of(cls, resampled: np.ndarray) -> "Interval | None":
        """The middle 95% of a figure's values in the resamples. None if it has no value in any."""
        values = resampled[~np.isnan(resampled)]
        if not len(values):
            return None
        low, high = np.percentile(values, [2.5, 97.5])
        return cls(float(low), float(high))


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that aren't None, or None if all are."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    return sum(present) / len(present)


class Bootstrap:
    """Many samples of the patients, drawn with replacement. A patient's cases are drawn together.

    Every figure is taken on the same samples, so the difference of two results is a paired difference.

    Args:
        patients: The patient of each case.

    Example:
        bootstrap = Bootstrap(["p1", "p1", "p2"])
        Interval.of(bootstrap.means([[0.9, 0.8, None]]))
    """

    def __init__(self, patients: Sequence[str]) -> None:
        names, self._patient_of_case = np.unique(patients, return_inverse=True)
        chances = np.full(len(names), 1 / len(names))
        random = np.random.default_rng(SEED)
        self._times_drawn = random.multinomial(len(names), chances, size=RESAMPLES).astype(float)

    def means(self, structures: Sequence[Sequence[float | None]]) -> np.ndarray:
        """For each sample, the mean over its cases and then over the structures.

        Args:
            structures: For each structure, its value in each case, or None where it wasn't scored.

        Returns:
            One mean for each sample. All are NaN if fewer than two patients have a value, since one shows no spread.
        """
        values = np.array(structures, dtype=float).T
        sums = np.zeros((self._times_drawn.shape[1], len(structures)))
        counts = np.zeros_like(sums)
        np.add.at(sums, self._patient_of_case, np.nan_to_num(values))
        np.add.at(counts, self._patient_of_case, ~np.isnan(values))
        if counts.any(axis=1).sum() < 2:
            return np.full(RESAMPLES, np.nan)

        with np.errstate(invalid="ignore"):  # a sample may have no case with the structure
            over_cases = (self._times_drawn @ sums) / (self._times_drawn @ counts)
            return np.nansum(over_cases, axis=1) / (~np.isnan(over_cases)).sum(axis=1)
