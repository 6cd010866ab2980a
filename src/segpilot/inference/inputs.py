"""The scans to predict, and the checks that each gets first."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segpilot.config import Config
from segpilot.data.cases import Case, Dataset, with_unique_names
from segpilot.data.datalists import read_datalist
from segpilot.data.folders import unlabelled_cases
from segpilot.data.formats import find_volumes, stem
from segpilot.data.grid import by
from segpilot.data.names import Name
from segpilot.data.patterns import match_scans
from segpilot.errors import ConfigError, SegpilotError, listed
from segpilot.inference.models import Model
from segpilot.preflight.rules import IMAGE_RULES
from segpilot.preflight.run import judge
from segpilot.preflight.scan import scan
from segpilot.preflight.survey import Scanned, Survey

log = logging.getLogger(__name__)


def find_inputs(inputs: Sequence[Path], config: Config, out: Path) -> list[Case]:
    """Files, folders, and the test sections of datalists."""
    cases, paths = [], []
    for path in inputs:
        if path.suffix.lower() in (".json", ".csv", ".tsv"):
            listed_cases = read_datalist(path, path.parent, config.data.modality).cases
            cases += [Case(case.name, case.images) for case in listed_cases if case.part == "test"]
        elif path.is_dir():
            paths += _scans_in(path, out)
        else:
            paths.append(path)
    paths = list({path.absolute(): path for path in paths}.values())
    if config.data.images:
        matched, others = match_scans(paths, config.data.images)
        if len(config.data.images) > 1:  # only the patterns know the channels' order
            cases += matched
            if matched and others:
                log.info("Skipped what fits no pattern of data.images: %s.", listed(others, 3))
            cases += [] if matched else unlabelled_cases(others, ["one file a case"])
            paths = []
    cases += unlabelled_cases(paths, config.data.modality)
    if not cases:
        raise ConfigError(f"Found no scan in {listed(inputs)}. Of a datalist, the test section is predicted.")
    stems = Counter(stem(case.images[0]) for case in cases)
    for index, case in enumerate(cases):  # a lone ct.nii.gz keeps its name; among others, its folder's is better
        file = case.images[0]
        if case.images == (file,) and {file, file.parent} & {*inputs} and stems[stem(file)] == 1:
            cases[index] = case if case.name in stem(file) else replace(case, name=stem(file))
    return with_unique_names(cases)


def _scans_in(folder: Path, out: Path) -> list[Path]:
    found = find_volumes(folder)
    if out.resolve() != folder.resolve():
        found = [path for path in found if out.resolve() not in path.resolve().parents]
    masks = [path for path in found if path != folder and Name.of(path, folder).is_label]
    if masks:
        log.info("Skipped what is named like a mask: %s.", listed(masks, 3))
    return sorted(set(found) - set(masks))


def check_input(case: Case, model: Model) -> None:
    """Raise for what the preflight finds wrong with an image; warn where it is merely unlike the training data."""
    facts = scan(case, model.config)
    findings = judge(Survey(model.config, Dataset([]), [Scanned(case, facts)]), IMAGE_RULES).findings
    errors = [finding for finding in findings if finding.severity == "error" and finding.code != "not-hounsfield"]
    if errors:
        raise SegpilotError("\n".join(f"{finding.code}: {finding.message}" for finding in errors))
    for finding in findings:
        if finding.severity != "note":
            log.warning("%s: %s", finding.code, finding.message)
    if model.field_of_view:
        (least, most), own = np.array(model.field_of_view), np.array(facts.field_of_view)
        if (own < least / 2).any() or (own > most * 2).any():
            sizes = (by(size.round()) for size in (own, least, most))
            log.warning("%s: its field of view is %s mm, but training saw %s to %s mm.", case.images[0], *sizes)
