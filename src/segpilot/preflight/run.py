"""The preflight from end to end: config -> cases -> facts -> findings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segpilot.config import Config, resolver
from segpilot.config.loading import make_config
from segpilot.config.schema import MAX_CLASSES
from segpilot.datasets import completion
from segpilot.datasets.cases import Dataset
from segpilot.datasets.layouts import read_dataset
from segpilot.datasets.splits import split
from segpilot.errors import ConfigError, DataError
from segpilot.parallel import in_parallel
from segpilot.preflight.findings import SEVERITIES, Culprit, Finding, after_accepting
from segpilot.preflight.renumbering import likely_class_count
from segpilot.preflight.rules import Rule, all_rules
from segpilot.preflight.scan.case import facts_of
from segpilot.preflight.survey import Scanned, Survey
from segpilot.progress import Progress, silent
from segpilot.text import counted

UNKNOWN = "unknown"  # the modality of a folder that doesn't say


@dataclass(frozen=True)
class Report:
    survey: Survey
    findings: list[Finding]

    @property
    def config(self) -> Config:
        """The given config, completed with the data set's names, structures and median spacing."""
        return self.survey.config

    def count(self, severity: str) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    @property
    def ok(self) -> bool:
        return not self.count("error")

    @property
    def verdict(self) -> str:
        tally = " and ".join(counted(self.count(severity), severity) for severity in ("error", "warning"))
        return f"{'Passed' if self.ok else 'Failed'}: {tally} in {counted(len(self.survey.scanned), 'case')}"

    def as_json(self) -> dict[str, Any]:
        findings = [finding.as_json() for finding in self.findings]
        return {"format": 1, "ok": self.ok, "class_voxels": self.survey.class_voxels(), "findings": findings}


def check(config: Config, progress: Progress = silent) -> Report:
    """Check a config's data against it."""
    if Path(config.cache_dir).resolve().is_relative_to(Path(config.data.root).resolve()):
        raise ConfigError(f"cache_dir: {config.cache_dir} lies under data.root. Set a cache_dir outside it.")
    try:
        report = judge(take_survey(config, progress), all_rules())
    except DataError as error:
        return _without_cases(config, error)
    if report.ok:
        _check_completed(report.config)
    return report


def check_folder(
    root: str, num_classes: int | None = None, progress: Progress = silent, overrides: Sequence[str] = ()
) -> Report:
    """Check a folder without a config, and so without the rules about a recipe."""
    content = {"num_classes": 2 if num_classes is None else num_classes, "data": {"root": root, "modality": UNKNOWN}}
    config = make_config(content, "the command line", overrides)
    try:
        if config.data.modality == [UNKNOWN]:
            config = _with_modality(config, read_dataset(config).modality or [UNKNOWN])
        survey = take_survey(config, progress)
    except DataError as error:
        return _without_cases(config, error)
    config = survey.config
    if config.data.modality == [UNKNOWN] and survey.imaged:
        channels = Counter(len(facts.channels) for _, facts in survey.imaged).most_common(1)[0][0]
        config = _with_modality(config, [UNKNOWN] * channels)
    if num_classes is None:
        named = len(completion.class_table(config.model_copy(update={"num_classes": 0}), survey.value_names))
        ignored = {config.labels.ignore}
        found = likely_class_count([{v: n for v, n in f.items() if v not in ignored} for f in survey.voxels_by_file])
        config = config.model_copy(update={"num_classes": min(max(2, named or found), MAX_CLASSES)})
    return judge(replace(survey, config=config), all_rules(["image", "data"]))


def take_survey(config: Config, progress: Progress) -> Survey:
    dataset = read_dataset(config)
    cases = split(dataset, config.data)
    config, value_names = completion.with_labels(config, dataset)
    config = completion.with_spacing(config, cases)
    scanned = in_parallel("Checking", lambda case: Scanned(case, facts_of(case, config)), cases, progress)
    return Survey(config, dataset, scanned, value_names)


def judge(survey: Survey, rules: Sequence[Rule]) -> Report:
    value_names = completion.without_displaced(survey.config, survey.value_names, survey.source_voxels)
    named = completion.with_names(survey.config, survey.dataset, value_names)
    survey = replace(survey, config=named, declared_names=survey.config.class_names)
    found = [finding for rule in rules for finding in rule(survey)]
    findings = [part for finding in found for part in after_accepting(finding, named.preflight.accept)]
    return Report(survey, sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)))


def _with_modality(config: Config, modality: list[str]) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update={"modality": modality})})


def _without_cases(config: Config, error: DataError) -> Report:
    finding = Finding(error.code, "error", "There are no cases to check.", [Culprit(None, error.file)], error.cause)
    return Report(Survey(config, Dataset([]), []), [finding])


def _check_completed(config: Config) -> None:
    """What can be judged only once the data set has given its names and its spacing."""
    make_config(config.plain(), "with this data set")
    weight = config.loss.arguments.get("weight")
    resolver.class_ids(config, "loss.weight", list(weight) if isinstance(weight, dict) else [])
    resolver.class_ids(config, "inference.largest_component", config.inference.largest_component)
    for region, classes in config.regions.items():
        resolver.class_ids(config, f"regions.{region}", classes)
