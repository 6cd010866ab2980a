"""Findings about label values and classes."""

from segpilot.datasets.completion import class_table
from segpilot.preflight import renumbering
from segpilot.preflight.findings import Cure, Finding, Findings
from segpilot.preflight.rules import rule
from segpilot.preflight.survey import Survey
from segpilot.text import counted, listed
from segpilot.volumes.labels import IGNORED, allowed


def value_cures(survey: Survey) -> list[Cure]:
    return renumbering.cures(survey.config, survey.voxels_by_file, list(survey.value_names))


@rule("label-is-image", fatal=True)
def scans_as_labels(survey: Survey) -> Findings:
    culprits = [
        survey.label_of(case, f"{len(facts.values):,} different values" if facts.values else "")
        for case, facts in survey.scanned
        if survey.label_is_image(facts)
    ]
    if culprits:
        summary = f"{counted(len(culprits), 'label')}: a scan's intensities, where class numbers are expected."
        advice = "Image and label are probably swapped, on disk or in the datalist. Swap them back."
        yield Finding("label-is-image", "error", summary, culprits, advice)


@rule("label-out-of-range", fatal=True)
def out_of_range(survey: Survey) -> Findings:
    values = [value for value, number in survey.class_of.items() if number is None]
    culprits = []
    for case, facts in survey.labelled:
        if found := [entry for value, entry in facts.values.items() if survey.class_of[value] is None]:
            voxels = counted(sum(entry.voxels for entry in found), "voxel")
            first = min(tuple(entry.first[::-1]) for entry in found)[::-1]
            culprits.append(survey.label_of(case, f"{voxels}, the first at {first}", found[0].spot))
    if culprits:
        classes = survey.config.num_classes
        summary = (
            f"{len(culprits)} of {counted(len(survey.scanned), 'label')} hold{'s' * (len(culprits) == 1)} the "
            f"value{'s' * (len(values) > 1)} {listed(values)}, but num_classes is {classes}, which allows "
            f"{allowed(classes)}."
        )
        advice = "To keep only some structures, list them in labels.map and set labels.others: 0."
        cures = value_cures(survey)
        yield Finding("label-out-of-range", "error", summary, culprits, advice * (len(values) > 3), cures)


@rule("class-absent")
def absent_classes(survey: Survey) -> Findings:
    if not any(case.part == "training" for case, _ in survey.labelled):
        return
    training, everywhere = survey.class_voxels("training"), survey.class_voxels()
    absent = [number for number, voxels in enumerate(training) if not voxels]
    if None in survey.class_of.values():  # the class may be what is out of range, and that finding has the cure
        absent = [number for number in absent if everywhere[number] and survey.numbering_holds]
    if not absent:
        return
    summary = (
        f"num_classes is {survey.config.num_classes}, but no training case has a voxel of class "
        f"{listed(map(survey.named, absent))}. The labels hold {listed(survey.class_of)}."
    )
    cures = []
    if held_out := [number for number in absent if everywhere[number]]:
        advice = f"Only validation cases have {listed(held_out)}. Choose another split, with data.fold."
    elif 0 in absent and IGNORED in survey.class_of.values():
        advice = "No voxel is background. Check labels.ignore: some background must be annotated."
    elif not any(everywhere[1:]):
        advice = "Every label is empty. Check how the masks were exported, and labels.map."
    else:
        advice = "If the class is only missing from these cases, set preflight: {accept: [class-absent]}"
        cures = value_cures(survey)
    yield Finding("class-absent", "error", summary, [], advice, cures)


@rule("class-table-mismatch")
def class_names(survey: Survey) -> Findings:
    config, source, declared = survey.config, survey.dataset.datalist, survey.declared_names
    table = dict(enumerate(declared)) if declared else class_table(config, survey.value_names)
    if not table or len(table) == config.num_classes:
        return
    where = "class_names" if declared else source.name if source else "the data set"
    summary = (
        f"{where} names {len(table)} classes, background included ({listed(table.values(), 5)}), but "
        f"num_classes is {config.num_classes}."
    )
    found = {number for value in survey.source_voxels if (number := survey.label_map.number_of(value)) is not None}
    cures = []
    if found == set(range(len(table))):
        cures.append(Cure("these names are right", {"num_classes": len(table)}))
    elif found == set(range(config.num_classes)) and not (declared and config.labels.map):
        names = [table.get(number, f"class {number}") for number in sorted(found)]
        cures.append(Cure("the masks are right, and the names are numbered like them", {"class_names": names}))
    culprits = [survey.culprit(None, source)] if source and not declared else []
    advice = "Give class_names with one name a class, the background first."
    yield Finding("class-table-mismatch", "error", summary, culprits, advice, cures)


@rule("class-not-validated")
def unvalidated_classes(survey: Survey) -> Findings:
    if not any(case.part == "validation" for case, _ in survey.scanned):
        summary = "There is no validation case, and training needs at least one."
        yield Finding("class-not-validated", "warning", summary, [], "Add cases of another patient.")
    elif survey.numbering_holds and all(f.values for c, f in survey.scanned if c.part == "validation"):
        training, validation = survey.class_voxels("training"), survey.class_voxels("validation")
        if missing := [n for n in range(1, len(training)) if training[n] and not validation[n]]:
            summary = f"No validation case has class {listed(map(survey.named, missing))}."
            advice = "The score will not tell whether it was learnt. Choose another split, with data.fold."
            yield Finding("class-not-validated", "warning", summary, [], advice)


@rule("label-empty")
def empty_labels(survey: Survey) -> Findings:
    culprits = [
        survey.label_of(case)
        for case, facts in survey.labelled
        if all(survey.class_of[value] in (0, IGNORED) for value in facts.values)
    ]
    if culprits and len(culprits) < len(survey.labelled):  # else the classes are absent
        summary = f"{counted(len(culprits), 'label')}: nothing but background."
        advice = "If the export failed, repeat it. If there is nothing to find, accept this in preflight.accept."
        yield Finding("label-empty", "warning", summary, culprits, advice)


@rule("class-dominant")
def dominant_class(survey: Survey) -> Findings:
    if not survey.numbering_holds or 0 not in survey.class_of.values():  # then the numbering is at fault
        return
    for value, number in survey.class_of.items():
        shares = [voxels[value] / voxels.total() for voxels in survey.voxels_by_file]
        if number and number > 0 and min(shares) > 0.5:
            summary = f"Class {survey.named(number)} fills at least {min(shares):.0%} of every volume."
            fix = {"labels": {"ignore": value}}
            last = number == survey.config.num_classes - 1 > 1 and value not in survey.config.labels.map
            cures = [Cure(f"{value} marks voxels that nobody annotated", {"num_classes": number} | fix)]
            advice = "It may mean 'not annotated' (labels.ignore), or be the background (map it to 0)."
            culprits = [survey.label_of(case) for case, _ in survey.labelled]
            yield Finding("class-dominant", "warning", summary, culprits, advice, cures if last else [])
