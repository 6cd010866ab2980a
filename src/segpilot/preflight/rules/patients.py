"""Whether a drawn split may divide patients, because the wrong part of the names was taken for the patient.

The structure of slice3_pat7 is that of pat7_slice3. But a patient's scans look alike, so their content often tells.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from segpilot.datasets.findings import Cure
from segpilot.datasets.patients import ENOUGH_GROUPS, Grouping, may_be_patients, other_readings
from segpilot.datasets.splits import has_own_split
from segpilot.formats.stacks import FEW_PICTURES
from segpilot.preflight.findings import Finding, Findings
from segpilot.preflight.rules import rule
from segpilot.preflight.survey import Scanned, Survey
from segpilot.text import listed

ALIKE = 0.65  # two scans are alike if they differ by less than this share of what two other scans differ by


@rule("patient-unclear")
def unclear_patients(survey: Survey) -> Findings:
    data, dataset = survey.config.data, survey.dataset
    is_drawn = dataset.folds_are_drawn and data.fold != "all" and (data.fold is not None or not has_own_split(dataset))
    scans = [scan for scan in survey.labelled if scan.facts.layout]
    scans = [scan for scan in scans if scan.case.patient_is_guessed or not scan.case.patient]
    if data.group or not is_drawn or not scans:
        return
    scans.sort(key=lambda scan: re.sub(r"\d+", lambda number: number[0].zfill(20), scan.case.name))
    for pattern, reading in other_readings([scan.case for scan in scans], Path(data.root)).items():
        if _may_be_right(reading, scans):
            first, second = next(pair for pair in _neighbours(reading, scans) if _are_apart(*pair))
            summary = (
                f"The split may divide patients. {first.case.name} and {second.case.name} are taken for the scans of "
                f"two patients, but both may be of the patient {reading[first.case.name]}."
            )
            patients = listed(dict.fromkeys(reading.values()), 3)
            accepted = survey.config.preflight.accept | {"patient-unclear": ["all"]}
            cures = [
                Cure(f"the patients are {patients}", {"data": {"group": pattern}}, by_hand=True),
                Cure("these two are of different patients", {"preflight": {"accept": accepted}}, by_hand=True),
            ]
            advice = "Or fill in the column patient of the table of cases."
            yield Finding("patient-unclear", "error", summary, [], advice, cures)
            return


def _may_be_right(reading: Grouping, scans: list[Scanned]) -> bool:
    """Whether this reading of the names may give the patients, although the split would divide its groups."""
    divided = [pair for pair in _neighbours(reading, scans) if _are_apart(*pair)]
    if 4 * len(divided) < len(scans):
        return False
    guess = {case.name: case.group for case, _ in scans}
    kept = [(one, other) for one, other in _neighbours(guess, scans) if _differ_in(reading, one, other)]
    if kept and _usual_difference(kept) < ALIKE * _usual_difference(divided):  # the scans confirm the guess
        return False

    are_flat = scans[0].facts.header.is_flat
    if kept and len(set(reading.values())) >= ENOUGH_GROUPS and may_be_patients(reading, are_flat):
        folders = {(case.group, case.images[0].parent) for case, _ in scans}
        has_a_folder_each = len(folders) == len(set(guess.values())) == len({folder for _, folder in folders})
        return not has_a_folder_each or _usual_difference(divided) < ALIKE * _usual_difference(kept)

    # Few and large groups are more likely sites or diagnoses, unless their pictures follow one another as slices do.
    large = [group for group in _groups(reading, scans) if are_flat and len(group) >= FEW_PICTURES]
    distant = [pair for group in large for pair in zip(group, group[len(group) // 2 :], strict=False)]
    return bool(distant) and _usual_difference(divided) < ALIKE * _usual_difference(distant)


def _groups(grouping: Grouping, scans: list[Scanned]) -> Iterable[list[Scanned]]:
    groups = defaultdict(list)
    for scan in scans:
        groups[grouping.get(scan.case.name, scan.case.name)].append(scan)
    return groups.values()


def _neighbours(grouping: Grouping, scans: list[Scanned]) -> list[tuple[Scanned, Scanned]]:
    """Each scan with the next one of its group."""
    return [pair for group in _groups(grouping, scans) for pair in pairwise(group)]


def _are_apart(one: Scanned, other: Scanned) -> bool:
    return one.case.group != other.case.group


def _differ_in(grouping: Grouping, one: Scanned, other: Scanned) -> bool:
    return grouping.get(one.case.name) != grouping.get(other.case.name)


def _usual_difference(pairs: list[tuple[Scanned, Scanned]]) -> float:
    return statistics.median(math.dist(one.facts.layout, other.facts.layout) for one, other in pairs)
