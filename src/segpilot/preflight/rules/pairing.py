"""Findings about how the cases are paired and split."""

import re

from segpilot.preflight.findings import Cure, Finding, Findings
from segpilot.preflight.rules import rule
from segpilot.preflight.survey import Survey
from segpilot.text import counted, listed


@rule("file-unpaired")
def unpaired(survey: Survey) -> Findings:
    if files := survey.dataset.unpaired:
        yield Finding(
            "file-unpaired",
            "warning",
            f"{counted(len(files), 'file')} without a partner will not be used.",
            [survey.culprit(None, file) for file in files],
            "An image and its label need the same name, apart from words such as image, label or seg.\n"
            "For other names, give data.images and data.labels. A table needs the columns image and label.",
        )


@rule("split-leak")
def undeclared_patients(survey: Survey) -> Findings:
    pattern = r"(?i)^((?:patient|pat|subject|sub)[-_]?\d+)"
    found = [(case, match[1]) for case, _ in survey.scanned if (match := re.search(pattern, case.name))]
    training = {patient for case, patient in found if case.part == "training" and not case.patient}
    culprits = [survey.culprit(c, c.images[0]) for c, patient in found if c.part != "training" and patient in training]
    if culprits:
        summary = "By their names, some validation scans are of patients who are in training too."
        cures = [Cure("a name starts with its patient", {"data": {"group": pattern}})] * (
            len(found) == len(survey.scanned)
        )
        yield Finding("split-leak", "warning", summary, culprits, "", cures)


@rule("image-channels")
def channel_order(survey: Survey) -> Findings:
    declared, own = survey.config.data.modality, survey.dataset.modality or []
    ours, theirs = ([name.upper() for name in names] for names in (declared, own))
    if ours != theirs and sorted(ours) == sorted(theirs):
        summary = f"data.modality is {listed(declared)}, but the data set's channels come as {listed(own)}."
        cures = [Cure("the data set is right", {"data": {"modality": own}})]
        yield Finding("image-channels", "warning", summary, [], "", cures)
    elif len(survey.dataset.channels) == len(declared) > 1:
        pairs = (
            f"{name} from the {words} files" for name, words in zip(declared, survey.dataset.channels, strict=True)
        )
        yield Finding("image-channels", "note", f"The channels are {listed(pairs)}.")
