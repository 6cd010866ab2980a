"""Look at a data set, and write a config for it."""

import logging
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segpilot.commands.init.draft import Source, as_config, as_text
from segpilot.commands.init.planner import Planned, make_plan, where_num_classes_goes
from segpilot.commands.init.pretrained import read_for_planning
from segpilot.commands.init.sizes import WIDTHS
from segpilot.commands.init.sizing import Budget, Trial
from segpilot.config import Config, load_config
from segpilot.config.yaml_text import inline
from segpilot.datasets.table import table_rows
from segpilot.errors import ConfigError, SegpilotError, explaining_file_errors
from segpilot.files import write_text
from segpilot.guard import Guard
from segpilot.preflight.run import Report
from segpilot.progress import Progress, silent
from segpilot.text import did_you_mean, listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A planned config.

    Args:
        path: The file that was written, if one was asked for.
        text: The config as YAML, with the reason for each key.
        config: The same, as `load_config` gives it.
        rows: The table of cases, which is saved as `config.data.cases`. `split` is each case's part in the planned run.
        report: The preflight's report on it. Unless `report.ok`, it won't train until the errors are cured.
        assumptions: The keys that rest on an assumption which the user should check, each with that assumption.
        where_num_classes_goes: A sentence that says so.
        steps: How many steps the run is expected to make.
        estimated_gb: The GPU memory that a step is expected to take.
        measured_gb: What a step really took, if there is a GPU.
    """

    path: Path | None
    text: str
    config: Config
    rows: list[dict[str, str]]
    report: Report
    assumptions: list[str]
    where_num_classes_goes: str
    steps: int
    estimated_gb: float
    measured_gb: float | None


@explaining_file_errors()
def plan(
    folder: str | Path,
    out: str | Path | None = None,
    *,
    model: str = "dynunet",
    weights: str | Path | None = None,
    trust_imports: bool = False,
    modality: str | Sequence[str] | None = None,
    images: str | Sequence[str] | None = None,
    labels: str | None = None,
    minutes: float | None = None,
    memory: float = 10,
    overrides: Sequence[str] = (),
    progress: Progress = silent,
) -> Plan:
    """Plan a config from a data set's facts, as `segpilot init` does.

    Args:
        folder: The data set.
        out: The config file to write. It must not exist yet. The table of cases goes beside it, as NAME.cases.csv.
        model: dynunet, unetr, swinunetr, segresnet or mednext.
        weights: A run, or a MONAI bundle's folder, to fine-tune. Its network stands in the place of `model`.
        trust_imports: Lets the config name a network or a transform of the weights' own, which will then be imported.
        modality: What each channel is, such as "CT" or ["T1", "T2"], if the data set doesn't say.
        images: The patterns of `data.images`, one for each channel, if the layout isn't found by itself.
        labels: The pattern of `data.labels`.
        minutes: How long the whole `train` command may take on this machine. Without it, the plan is for a GPU.
        memory: The GPU's memory in GB.
        overrides: Keys about the data or the machine, such as "data.fold=1". They go into the config.
        progress: Is told how many cases are checked.

    Raises:
        SegpilotError: If there is no training case to plan from, or an argument is wrong.

    Example:
        planned = segpilot.plan("data/mine", "configs/mine.yaml", model="dynunet", modality="CT", minutes=30)
        segpilot.train(planned.path)
    """
    path = None if out is None else Path(out)
    if path:
        _check_output(path)
    source = _source(folder, modality, images, labels, overrides)
    source = replace(source, table=path.with_suffix(".cases.csv") if path else None)
    budget = _budget(model, memory, minutes)
    if weights:
        _check_weights(str(weights), trust_imports)
    planned = make_plan(source, budget, progress, str(weights) if weights else None)
    _warn_of_overrun(planned, minutes)
    if minutes and planned.sizing.contention:
        log.warning(planned.sizing.contention)

    text = as_text(planned.entries)
    if path:
        _check_output(path)  # planning takes a while
        write_text(path, text)
        if table := planned.report.survey.dataset.table_update:
            table.save()
    config = load_config(path) if path else as_config(planned.entries)
    sizing = planned.sizing
    return Plan(
        path=path,
        text=text,
        config=config,
        rows=_table_rows(planned.report),
        report=planned.report,
        assumptions=_assumptions(planned),
        where_num_classes_goes=where_num_classes_goes(config),
        steps=sizing.timetable.steps if sizing.timetable else config.train.steps or 0,
        estimated_gb=sizing.candidate.estimated_gb,
        measured_gb=sizing.measured.peak_gb if sizing.measured else None,
    )


def _check_output(path: Path) -> None:
    """No file is replaced, so neither is an input."""
    if path.is_dir():
        raise ConfigError(f"--out: {path} is a folder. Give the name of a file.")
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists. Delete it, or choose another --out.")
    Guard.check_folder(path.parent, "--out")


def _check_weights(weights: str, trust_imports: bool) -> None:
    settings = read_for_planning(weights).settings
    if not trust_imports:
        from segpilot.inference.trust import refuse_imports

        refuse_imports(Path(weights), settings)


def _source(
    folder: str | Path,
    modality: str | Sequence[str] | None,
    images: str | Sequence[str] | None,
    labels: str | None,
    overrides: Sequence[str],
) -> Source:
    channels = []
    for given in _as_list(modality):
        channels += [name.strip() for name in given.split(",") if name.strip()]
    patterns = _as_list(images)
    if bool(patterns) != bool(labels):
        raise ConfigError(
            "--images and --labels go together, as in --images '{case}/t1.nii.gz' --labels '{case}/seg.nii.gz'."
        )
    if len(patterns) > 1 and channels and len(channels) != len(patterns):
        raise ConfigError(
            f"--images has {len(patterns)} patterns, but --modality names {len(channels)}. Give one name for each."
        )
    return Source(str(folder), channels, patterns, labels and str(labels), _as_list(overrides))


def _as_list(value: str | Path | Sequence[str] | None) -> list[str]:
    if isinstance(value, str | Path):
        return [str(value)]
    return [str(item) for item in value or ()]


def _budget(model: str, memory: float, minutes: float | None) -> Budget:
    name = str(model).lower()
    if name not in WIDTHS:
        raise ConfigError(f"--model: init plans for {listed(WIDTHS)}, and not {model}.{did_you_mean(model, WIDTHS)}")
    _check_positive("--memory", memory)
    if minutes is None:
        return Budget(name, memory, trial=_trial_on_gpu())
    _check_positive("--minutes", minutes)
    from segpilot.commands.init.trial import measure  # torch takes seconds to load

    return Budget(name, memory, minutes, measure)


def _check_positive(option: str, number: object) -> None:
    if not isinstance(number, int | float) or not 0 < number < math.inf:
        raise ConfigError(f"{option} must be a number above 0, and not {number!r}.")


def _trial_on_gpu() -> Trial | None:
    """Without minutes, a trial is worth its time only to measure a GPU's memory."""
    if not shutil.which("nvidia-smi"):
        return None
    from segpilot.commands.init.trial import measure
    from segpilot.runtime.devices import choose_device

    try:
        device = choose_device("auto")
    except SegpilotError as error:  # the config may be meant for another machine
        log.warning("The memory is estimated, and not measured. %s", error)
        return None
    return measure if device.type == "cuda" else None


def _warn_of_overrun(planned: Planned, minutes: float | None) -> None:
    timetable = planned.sizing.timetable
    if minutes and timetable and timetable.minutes > 1.1 * minutes:
        log.warning(
            "The train command will take about %.1f minutes, and not %g: starting, caching and scoring alone take "
            "%.0f seconds here. Give more --minutes for a useful model.",
            timetable.minutes,
            minutes,
            timetable.other_seconds,
        )


def _assumptions(planned: Planned) -> list[str]:
    assumed = {key: entry for key, entry in planned.entries.items() if entry.is_assumed}
    return [f"{key}: {inline(entry.value)}\n  {entry.reason}" for key, entry in assumed.items()]


def _table_rows(report: Report) -> list[dict[str, str]]:
    """The table's rows, with the part that each case has in the planned run."""
    survey = report.survey
    cases = [case for case, _ in survey.scanned] + [case for case in survey.dataset.cases if case.part == "test"]
    return table_rows(cases, Path(survey.config.data.root)) if cases else []
