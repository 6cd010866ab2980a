"""The scans to predict, and the checks that each gets first."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segpilot.datasets.cases import Case, Dataset, with_unique_names
from segpilot.datasets.datalists import read_datalist
from segpilot.datasets.folders import unlabelled_cases
from segpilot.datasets.names import Name, joined
from segpilot.datasets.patterns import match_scans
from segpilot.errors import ConfigError, SegpilotError
from segpilot.formats.readers import find_volumes, stem
from segpilot.inference.models import Model
from segpilot.preflight.rules import IMAGE_RULES
from segpilot.preflight.run import judge
from segpilot.preflight.scan import scan
from segpilot.preflight.survey import Scanned, Survey
from segpilot.text import listed
from segpilot.volumes.grid import format_shape

log = logging.getLogger(__name__)


def find_inputs(inputs: Sequence[Path], model: Model, out: Path) -> list[Case]:
    """Files, folders, and the test sections of datalists."""
    config, cases, paths = model.config, [], []
    for path in inputs:
        if path.suffix.lower() in (".json", ".csv", ".tsv"):
            listed_cases = read_datalist(path, path.parent, config.data.modality).cases
            cases += [Case(case.name, case.images) for case in listed_cases if case.part == "test"]
        elif path.is_dir():
            paths += _scans_in(path, out)
        else:
            paths.append(path)
    paths = list({path.absolute(): path for path in paths}.values())
    found = _grouped(paths, model)
    if skipped := set(paths) - {image for case in found for image in case.images}:
        log.info("Skipped what is none of the model's channels: %s.", listed(sorted(skipped), 3))
    cases += found
    if not cases:
        raise ConfigError(f"Found no scan in {listed(inputs)}. Of a datalist, the test section is predicted.")
    stems = Counter(stem(case.images[0]) for case in cases)
    for index, case in enumerate(cases):  # a lone ct.nii.gz keeps its name; among others, its folder's is better
        file = case.images[0]
        if case.images == (file,) and {file, file.parent} & {*inputs} and stems[stem(file)] == 1:
            cases[index] = case if case.name in stem(file) else replace(case, name=stem(file))
    return with_unique_names(cases)


def _grouped(paths: list[Path], model: Model) -> list[Case]:
    """The order of channels is never guessed: a wrong one gives a wrong mask, and no error."""
    data = model.config.data
    if data.images and len(data.images) > 1 and (matched := match_scans(paths, data.images)):
        return matched
    numbered = [f"{channel:04}" for channel in range(len(data.modality))]
    by_modality = [joined(name) for name in data.modality if len(data.modality) > 1]
    namings = [n for n in (model.channel_names, by_modality, numbered) if len(set(n) - {""}) == len(numbered)]
    cases = unlabelled_cases(paths, namings)
    if len(numbered) > 1 and any(len(case.images) == 1 for case in cases):
        log.info("A scan is one file with all channels, or files whose names end in %s.", listed(namings[0]))
    return cases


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
            sizes = (format_shape(size.round()) for size in (own, least, most))
            log.warning("%s: its field of view is %s mm, but training saw %s to %s mm.", case.images[0], *sizes)
