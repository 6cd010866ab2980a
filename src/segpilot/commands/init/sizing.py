"""Choose the largest plan size that the memory and the minutes allow."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from segpilot.commands.init import recipe
from segpilot.commands.init.anatomy import Anatomy
from segpilot.commands.init.draft import Entries, as_config
from segpilot.commands.init.sizes import Candidate, PlanSize, fit_size, size_entries, slice_sizes, volume_sizes
from segpilot.commands.init.timing import Measurement, Timetable, Workload, make_timetable
from segpilot.config import Config
from segpilot.config.schema import DEFAULT_STEPS
from segpilot.config.yaml_text import Entry
from segpilot.datasets.cases import Part
from segpilot.errors import ConfigError
from segpilot.preflight.survey import Survey

Trial = Callable[[Config, Survey], Measurement]  # trial.measure, which alone of the planner imports torch
MEMORY_TRIALS = 3
QUIET_CPU_SHARE = 0.8
MOST_HELD_GB = 1.0  # of preprocessed cases


@dataclass(frozen=True)
class Budget:
    """What a run may use.

    Args:
        model: A key of WIDTHS.
        memory_gb: The GPU's memory.
        minutes: The time for the whole `train` command, or None for a run of a fixed number of steps.
        trial: Measures a config on this machine. It is needed with `minutes`; without, it checks the memory.
    """

    model: str
    memory_gb: float
    minutes: float | None = None
    trial: Trial | None = None


@dataclass(frozen=True)
class Sizing:
    """A candidate, with what is known of its cost."""

    candidate: Candidate
    measured: Measurement | None = None
    timetable: Timetable | None = None
    cpu_share: float = 1.0  # the least of all the trials, those of larger plans too

    @property
    def contention(self) -> str:
        """What to say if the machine was busy while the plans were timed."""
        if self.cpu_share >= QUIET_CPU_SHARE:
            return ""
        return (
            f"The machine was busy: init got only {self.cpu_share:.0%} of its cores' time, so this plan is smaller "
            "than a quiet machine allows. Unless it will be as busy in training, run init again when it is idle."
        )


class Sizer:
    """Chooses the spacing, the patch, the network and the length of the run.

    Args:
        entries: The keys that describe the data set.
        survey: The data set's facts under those keys, at the scans' own spacing.
        anatomy: The size of the scans and their structures.
        budget: What the run may use.
        coarsest: A limit on the spacing, in mm.
    """

    def __init__(
        self, entries: Entries, survey: Survey, anatomy: Anatomy, budget: Budget, coarsest: float = math.inf
    ) -> None:
        self.entries = entries
        self.survey = survey
        self.anatomy = anatomy
        self.budget = budget
        self.coarsest = coarsest
        self.cpu_share = 1.0

    def choose(self) -> Sizing:
        chosen = self._largest_in_time() if self.budget.minutes else self._largest_in_memory()
        if chosen is None:
            raise ConfigError(
                f"--memory: even the smallest {self.budget.model} doesn't fit in {self.budget.memory_gb:g} GB, or in "
                "what is free on this machine. Give more memory, or choose another --model."
            )
        return replace(chosen, cpu_share=self.cpu_share)

    def _largest_in_memory(self) -> Sizing | None:
        for candidate in reversed(list(self._candidates())):
            if sizing := self._tried(candidate):
                return sizing
        return None

    def _largest_in_time(self) -> Sizing | None:
        chosen = None
        for candidate in self._candidates():
            if chosen and self._is_hopeless(candidate, chosen):
                break
            sizing = self._tried(candidate)
            if sizing is None or sizing.timetable is None:
                break
            if chosen and sizing.timetable.steps < candidate.size.least_steps:
                break
            chosen = sizing
        return chosen

    @staticmethod
    def _is_hopeless(candidate: Candidate, below: Sizing) -> bool:
        """Whether a candidate gets too few steps even at best, so that its slow trial can be skipped."""
        if below.timetable is None or below.measured is None:
            return False
        steps_at_best: float = below.timetable.steps
        if below.measured.peak_gb is None:  # a GPU may have had room to spare, but a CPU's time follows the voxels
            steps_at_best *= min(1, 1.5 * below.candidate.batch_voxels / candidate.batch_voxels)
        return steps_at_best < candidate.size.least_steps

    def _sizes(self) -> list[PlanSize]:
        """Single slices, if the labels allow no spacing at which the slices are about as thin as a voxel is wide."""
        in_3d = volume_sizes(self.budget.model)
        smallest = self._fit(in_3d[0], math.inf)
        is_flat = self.anatomy.scan[self.anatomy.slice_axis] < 2 * self.anatomy.spacing[self.anatomy.slice_axis]
        if self.budget.model == "dynunet" and smallest and (smallest.geometry.has_thick_slices or is_flat):
            return slice_sizes()
        return in_3d

    def _candidates(self) -> Iterator[Candidate]:
        """The plans from the smallest up. A wider network is left out if the memory would force a smaller patch."""
        below = None
        for size in self._sizes():
            candidate = self._fit(size, self.budget.memory_gb)
            if candidate is None:
                continue
            if below and (candidate.is_like(below) or self._loses_view(candidate, below)):
                continue
            below = candidate
            yield candidate

    def _loses_view(self, candidate: Candidate, below: Candidate) -> bool:
        unlimited = self._fit(candidate.size, math.inf)
        short_of_memory = unlimited is not None and candidate.patch_voxels < unlimited.patch_voxels
        return short_of_memory and candidate.patch_voxels < 0.6 * below.patch_voxels

    def _fit(self, size: PlanSize, memory_gb: float) -> Candidate | None:
        return fit_size(self.survey.config, self.budget.model, size, self.anatomy, memory_gb, self.coarsest)

    def _tried(self, candidate: Candidate) -> Sizing | None:
        """Measure a candidate, and shrink it while its real peak is above the memory. None if it doesn't fit."""
        budget = self.budget
        if budget.trial is None:
            return Sizing(candidate)
        for _ in range(MEMORY_TRIALS):
            config = as_config(self.entries | self._recipe(candidate))
            measured = budget.trial(config, self.survey)
            self.cpu_share = min(self.cpu_share, measured.cpu_share)
            if math.isinf(measured.step_seconds):
                share_that_fits = 0.7
            elif measured.peak_gb and measured.peak_gb > budget.memory_gb:
                share_that_fits = 0.95 * budget.memory_gb / measured.peak_gb
            elif budget.minutes:
                return Sizing(candidate, measured, make_timetable(config, self._workload(), measured, budget.minutes))
            else:
                return Sizing(candidate, measured)
            smaller = self._fit(candidate.size, share_that_fits * candidate.estimated_gb)
            if smaller is None:
                break
            candidate = smaller
        return None

    def _workload(self) -> Workload:
        return Workload(self._case_sizes("training"), self._case_sizes("validation"))

    def _case_sizes(self, part: Part) -> list[np.ndarray]:
        return [self.anatomy.spacing * facts.target_shape for case, facts in self.survey.imaged if case.part == part]

    def _training_gigabytes(self, candidate: Candidate) -> float:
        voxels = sum(np.prod(size / candidate.geometry.spacing) for size in self._case_sizes("training"))
        bytes_per_voxel = 4 * len(self.survey.config.data.modality) + 2  # float32 images, and an int16 label
        return float(voxels * bytes_per_voxel / 1e9)

    def _size_entries(self, candidate: Candidate) -> Entries:
        return size_entries(candidate, self.anatomy)

    def _recipe(self, candidate: Candidate) -> Entries:
        entries = self._size_entries(candidate)
        entries |= recipe.augmentation(self.survey, self.anatomy, candidate.geometry)
        if candidate.size.slice_wise and self._training_gigabytes(candidate) <= MOST_HELD_GB:
            entries["train.cache_on_device"] = Entry(
                True, "The training cases fit in memory, and opening a file for each slice would slow every step."
            )
        entries["loss"] = recipe.loss(self.survey, self.anatomy, candidate.geometry)
        return entries | recipe.training()

    def entries_for(self, sizing: Sizing) -> Entries:
        """The whole config."""
        entries = self.entries | _length_entries(sizing, self.budget) | self._recipe(sizing.candidate)
        entries["model"] = Entry(entries["model"].value, _describe_model(sizing, self.budget))
        if sizing.timetable and sizing.timetable.overlap < 0.5:
            entries["inference.overlap"] = Entry(
                sizing.timetable.overlap, "Predicting with fewer windows leaves more time to train."
            )
        if sizing.timetable and not sizing.timetable.mirror:
            entries.pop("inference.mirror", None)
        if sizing.measured and sizing.measured.faster_precision:
            entries["precision"] = Entry(
                sizing.measured.faster_precision,
                "On this CPU, fp32 measured faster than bf16. Remove this key for a GPU.",
            )
        return entries


def _length_entries(sizing: Sizing, budget: Budget) -> Entries:
    timetable = sizing.timetable
    if timetable is None:
        return {
            "train.steps": Entry(
                DEFAULT_STEPS, "This many steps suit a GPU. `init --minutes` fits a run into a given time."
            ),
            "train.val_every": Entry(1000, "Validation runs every so many steps, and at the end."),
        }
    reason = (
        f"You asked for {budget.minutes:g} min in all. Starting up and the final scoring take about "
        f"{timetable.other_seconds:.0f} seconds on this machine, and training gets the rest."
    )
    if sizing.contention:
        reason += f" {sizing.contention}"
    return {
        "train.max_minutes": Entry(float(f"{timetable.training_seconds / 60:.3g}"), reason),
        "train.val_every": Entry(timetable.val_every, "Validation runs every so many steps, and at the end."),
    }


def _describe_model(sizing: Sizing, budget: Budget) -> str:
    description = f"This is the largest network within the limit of {budget.memory_gb:g} GB"
    if sizing.timetable:
        description += f" that gets enough steps in {budget.minutes:g} min: about {sizing.timetable.steps:,} here"
    if sizing.measured and sizing.measured.peak_gb:
        description += f". A step took {sizing.measured.peak_gb:.1f} GB on this machine's GPU."
    else:
        description += f". On a GPU, it would need about {sizing.candidate.estimated_gb:.1f} GB of memory."
    if budget.model == "dynunet":
        description += " init plans a DynUNet by default, since it scores higher than a UNETR in the same time."
    return description
