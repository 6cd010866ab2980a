"""Cases from a datalist: a table, the JSON of the Decathlon and of BTCV, or nnU-Net's dataset.json."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segpilot.datasets.cases import MAX_CASES, PART_WORDS, Case, DataFolder, Dataset, Part, Unused
from segpilot.datasets.discovery.channels import channel_key, is_sequence
from segpilot.datasets.discovery.names import as_file_name, case_name, folded, joined, on_disk, part_named_in
from segpilot.datasets.discovery.tables import (
    CONVERT_MASKS,
    RUN_LENGTHS,
    TABLE_ENDINGS,
    UNREADABLE,
    JsonObject,
    Row,
    Table,
    annotated_in,
    fold_number,
    is_mistyped_fold,
    part_in,
    read_json,
    read_table,
    role_of,
    title_words,
    whole_number,
)
from segpilot.errors import ConfigError, DataError
from segpilot.formats.dicom.tags import DicomPath, is_dicom, is_dicom_file
from segpilot.formats.pictures import is_flat_picture, slice_files
from segpilot.formats.readers import ending, find_volumes, stem
from segpilot.text import listed

STRUCTURE_TITLE = "label: "  # before a structure's name, in the title of the column with its masks
REFERENCE_TITLE = "reference_channel"
FILE_SEPARATOR = " | "  # between DICOM files that make one volume, where no folder holds just them
TABLE_SUFFIX = ".cases.csv"  # of a config's table, which is never taken for the data set's own list
_YES_OR_NO = {"", "yes", "no", "y", "n", "true", "false", "x", "0", "1"}


def is_datalist(path: Path, modality: Sequence[str]) -> bool:
    """Whether a file looks like a datalist. Never raises."""
    try:
        if not path.is_file():
            return False
        if path.suffix.lower() == ".json":
            return _is_json_datalist(path)
        return path.suffix.lower() in TABLE_ENDINGS and _find_table(path, modality) is not None
    except UNREADABLE:
        return False


def read_datalist(path: Path, root: Path, modality: Sequence[str]) -> Dataset:
    """The cases that a JSON file or a table lists, with whatever else it says. Its paths are below `root`."""
    if not os.path.isfile(path):
        cause = "it is a folder, and not a datalist" if os.path.isdir(path) else "there is no such datalist"
        raise DataError("file-missing", path, f"{cause}. data.datalist is a file's name, relative to data.root.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise DataError("file-unreadable", path, "segpilot doesn't read workbooks. Save the sheet as CSV.")
    try:
        if path.suffix.lower() == ".json":
            return replace(_read_json(path, root), datalist=path)
        return replace(_read_table(path, root, modality), datalist=path)
    except UNREADABLE as error:
        raise DataError("file-unreadable", path, f"can't be read as a datalist: {error}") from error


def mistyped_folds(cases: Sequence[Case]) -> str:
    """What is wrong with the folds of a datalist's cases, or "". Readers leave it to the caller to report."""
    titles = {title for title in {title for case in cases for title in case.cells} if role_of(title) == "fold"}
    cells = [(case, str(case.cells[title])) for case in cases for title in case.cells.keys() & titles]
    wrong = [f"{cell!r:.60} for {case.name}" for case, cell in cells if is_mistyped_fold(cell, case.part)]
    if not wrong:
        return ""
    return f"a fold must be a number, or empty for a case that always trains, but it is {listed(wrong, 3)}"


def find_datalists(folder: DataFolder) -> list[Path]:
    """data.datalist; else dataset.json; else the only datalist in the root, or one each for training and the rest."""
    data = folder.config.data
    path = on_disk(folder.root, data.datalist or "dataset.json")
    if data.datalist or os.path.exists(path):
        return [path]
    visible = sorted(file for file in folder.root.iterdir() if not file.name.startswith((".", "~$")))
    found = [file for file in visible if is_datalist(file, data.modality) and not file.name.endswith(TABLE_SUFFIX)]
    parts = {part_named_in(file.stem) for file in found} - {None}
    if len(found) > 1 and len(parts) < len(found):
        names = listed(file.name for file in found)
        raise ConfigError(f"data.datalist: {folder.root} holds {names}. Say which one to use.")
    return found


def read_datalists(paths: Sequence[Path], root: Path, modality: Sequence[str]) -> Dataset:
    """One datalist; or train.csv, val.csv and test.csv together, each for the part that its name says."""
    if len(paths) == 1:
        return read_datalist(paths[0], root, modality)
    training_first = sorted(paths, key=lambda path: part_named_in(path.stem) != "training")
    datasets = [read_datalist(path, root, modality) for path in training_first]
    merged = replace(datasets[0], cases=[], unused=[], findings=[])
    for path, dataset in zip(training_first, datasets, strict=True):
        merged.cases += [replace(case, part=case.part or part_named_in(path.stem)) for case in dataset.cases]
        merged.unused += dataset.unused
        merged.findings += dataset.findings
    return merged


def _listed_case(root: Path, images: Sequence[str], label: str | None) -> Case:
    """The case of the files as a list names them. A label that is a folder holds one mask per structure."""
    paths = tuple(_listed_path(root, image) for image in images)
    if len(paths) == 1 and not os.path.exists(paths[0]):
        paths = _numbered_channels(paths[0]) or paths
    if not label:
        return Case(case_name(paths, ["0000"]), paths)

    mask = _listed_path(root, label)
    name = case_name(paths, ["0000"])
    if stem(mask).endswith("_0000"):  # then it is the case's number, and not a channel's
        name = case_name(paths)
    is_stack = slice_files(mask) and (os.path.isdir(paths[0]) or not is_flat_picture(paths[0]))
    if os.path.isdir(mask) and not is_stack:
        structures = {stem(file): file for file in find_volumes(mask)}
        if structures:
            return Case(name, paths, structures=structures)
    return Case(name, paths, mask)


def _listed_path(root: Path, written: str) -> Path:
    path = on_disk(root, written)
    if FILE_SEPARATOR not in written or os.path.exists(path):
        return path
    files = [on_disk(root, file) for file in written.split(FILE_SEPARATOR)]
    return DicomPath.of(files[0], files)


def _numbered_channels(image: Path) -> tuple[Path, ...]:
    """nnU-Net's first lists say c7.nii.gz for the files c7_0000.nii.gz, c7_0001.nii.gz and so on."""
    suffix = ending(image)
    channels: list[Path] = []
    while suffix:
        channel = image.with_name(f"{stem(image)}_{len(channels):04}{suffix}")
        if not os.path.exists(channel):
            break
        channels.append(channel)
    return tuple(channels)


# JSON


def _is_json_datalist(path: Path) -> bool:
    """Whether the file lists cases' files, or describes an nnU-Net data set. A split by names does neither."""
    content = read_json(path)
    if not isinstance(content, dict):
        return False
    if "channel_names" in content:
        return True
    sections = {PART_WORDS[key]: entries for key, entries in content.items() if key in PART_WORDS}
    training = sections.get("training") or sections.get("validation")
    if isinstance(training, list):
        return any(isinstance(entry, dict) for entry in training)
    return any(isinstance(entries, list) for entries in sections.values())


def _read_json(path: Path, root: Path) -> Dataset:
    """Raises ValueError for whatever in the file isn't as a datalist has it."""
    content = read_json(path)
    if not isinstance(content, dict):
        raise ValueError('expected {"training": [{"image": ..., "label": ...}, ...]}')
    dataset = Dataset([])
    for key, entries in content.items():
        if key not in PART_WORDS or not entries:
            continue
        if not isinstance(entries, list) or len(entries) > MAX_CASES:
            raise ValueError(f'"{key}" must be a list of at most {MAX_CASES:,} cases')
        dataset.cases += [_json_case(entry, root, PART_WORDS[key]) for entry in entries]
    dataset.cases += _nnunet_cases(content.get("dataset"), path.parent)
    dataset.modality = _modality(content.get("channel_names") or content.get("modality"))
    _read_label_table(content.get("labels") or [], dataset)
    return dataset


def _nnunet_cases(entries: Any, folder: Path) -> list[Case]:
    """nnU-Net's {"dataset": {name: {"images": [...], "label": ...}}}, whose files may lie anywhere."""
    if not isinstance(entries, JsonObject) or not any(isinstance(entry, dict) for entry in entries.values()):
        return []
    cases = []
    for key, entry in entries.items():
        case = _json_case(entry, folder, None)
        cases.append(replace(case, name=as_file_name(entries.spelling[key], case.images[0]) or case.name))
    return cases


def _json_case(entry: Any, root: Path, part: Part | None) -> Case:
    fields = entry if isinstance(entry, dict) else {"image": entry}
    images = fields.get("image", fields.get("images"))
    if not isinstance(images, list):
        images = [images]
    label = fields.get("label")
    files = list(images)
    if label or part != "test":
        files.append(label)
    if not images or not all(isinstance(file, str) and file.strip() for file in files):
        kind = f"{part} case" if part else "case"
        raise ValueError(f'each {kind} needs an "image" and a "label" file, but one is {entry!r:.200}')

    patient = fields.get("patient", fields.get("patient_id"))
    annotated = fields.get("annotated")
    if not isinstance(annotated, list):
        annotated = None if annotated is None or isinstance(annotated, bool) else annotated_in(str(annotated))
    if part is None:  # nnU-Net's paths may start with $nnUNet_raw
        images, label = list(map(os.path.expandvars, images)), os.path.expandvars(str(label))
    return replace(
        _listed_case(root, images, label or None),
        part=part,
        patient=None if patient is None else str(patient),
        annotated=None if annotated is None else tuple(map(str, annotated)),
        fold=fold_number(str(fields.get("fold"))),
        cells=fields,
    )


def _modality(entry: Any) -> list[str] | None:
    if not entry:
        return None
    if isinstance(entry, dict):
        numbered = {_number(key, "a channel"): name for key, name in entry.items()}
        entry = [numbered[number] for number in sorted(numbered)]
    names = entry if isinstance(entry, list) else [entry]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f'each channel needs a name, as in "modality": {{"0": "CT"}}, but they are {entry!r:.200}')
    return names


def _number(written: Any, what: str) -> int:
    number = whole_number(str(written))
    if number is None:
        raise ValueError(f"{what} must have a whole number, but has {written!r:.60}")
    return number


def _read_label_table(table: Any, dataset: Dataset) -> None:
    """Decathlon has {value: name}. nnU-Net has {name: value}, and {name: [values]} for regions."""
    if isinstance(table, list):
        has_background = bool(table) and re.fullmatch("back ?ground|bg", folded(str(table[0])))
        dataset.value_names = _named_values(dict(enumerate(table, 0 if has_background else 1)))
    elif isinstance(table, JsonObject) and _is_by_value(table):
        for key, name in table.items():
            if whole_number(key) is None:
                raise ValueError(f'"labels" must pair whole numbers with names, but has "{key}": {name!r:.60}')
        dataset.value_names = _named_values({_number(key, "a label"): name for key, name in table.items()})
    elif isinstance(table, JsonObject):
        _read_nnunet_labels(table, dataset)


def _is_by_value(table: JsonObject) -> bool:
    has_names_as_values = any(isinstance(entry, str) and not entry.isdigit() for entry in table.values())
    return has_names_as_values or all(key.isdigit() for key in table)


def _named_values(names: dict[int, Any]) -> dict[int, str]:
    return {value: str(name or "").strip() or f"class {value}" for value, name in names.items()}


def _read_nnunet_labels(table: JsonObject, dataset: Dataset) -> None:
    regions = {}
    for key, entry in table.items():
        name = table.spelling[key].strip()
        written = entry if isinstance(entry, list) else [entry]
        values = [_number(value, f'the label "{name}"') for value in written]
        if not name or not values:
            raise ValueError(f'each of the "labels" needs a name and a value, but one is "{name}": {entry!r:.60}')
        if key == "ignore":
            dataset.ignore = _number(entry, 'the label "ignore"')
            continue
        if len(values) == 1:
            dataset.value_names[values[0]] = name
        if values != [0]:
            regions[name] = values
    if all(len(values) == 1 for values in regions.values()):
        return
    dataset.regions = regions
    for name in sorted(regions, key=lambda region: len(regions[region])):
        for value in regions[name]:
            dataset.value_names.setdefault(value, f"{name} {value}")


# Tables


@dataclass
class _CaseTable:
    rows: list[Row]
    images: list[int]  # the columns of the channels, in their order
    roles: dict[str, int]  # the other columns
    structures: dict[str, int]  # the columns of single structures' masks

    def cell(self, row: Row, role: str) -> str:
        return row.cell(self.roles.get(role))


def _find_table(path: Path, modality: Sequence[str]) -> Table | None:
    return read_table(path, lambda titles: "label" in map(role_of, titles) and _image_columns(titles, modality))


def _read_table(path: Path, root: Path, modality: Sequence[str]) -> Dataset:
    """Raises ValueError, with the line, for whatever in the table can't be read for certain."""
    found = _find_table(path, modality)
    if found is None:
        raise ValueError("it needs a header row with the columns image and label (split and patient are optional)")
    return _cases_in_table(found, path, root, modality)


def cases_in_rows(rows: Sequence[dict[str, str]], root: Path) -> list[Case]:
    """The cases of a table that is in memory, as each row's cells by their titles."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    cells = [Row(line, [row.get(title, "") for title in titles]) for line, row in enumerate(rows, 2)]
    return _cases_in_table(Table([], Row(1, titles), cells), Path(), root, ()).cases


def is_standard_title(title: str) -> bool:
    """Whether a column of this title has a meaning in the table of cases, as opposed to being the user's own."""
    if role_of(title) == "name":  # beside the column case, one called ID is the user's
        return folded(title) == "case"
    is_image = 1 in _image_columns(["image", title], ())  # beside the column image, one called ADC is the user's too
    return bool(role_of(title) or _structure_in(title) or title == REFERENCE_TITLE or is_image)


def _structure_in(title: str) -> str:
    word, _, structure = title.partition(":")
    return structure.strip() if folded(word) == "label" else ""


def _cases_in_table(found: Table, path: Path, root: Path, modality: Sequence[str]) -> Dataset:
    if len(found.rows) > MAX_CASES:
        raise ValueError(f"it has more than the limit of {MAX_CASES:,} cases")
    titles = found.header.cells
    places = _image_columns(titles, modality)
    if len(set(places.values())) < len(places):
        rivals = listed(titles[column] for column in places)
        raise ValueError(f"two columns could be the same image, of {rivals}. Rename one, or number the channels.")
    structures = {_structure_in(title): column for column, title in enumerate(titles) if _structure_in(title)}
    roles = _roles(titles, [*places, *structures.values()])
    table = _CaseTable(found.rows, sorted(places, key=places.__getitem__), roles, structures)

    dataset = Dataset([])
    _drop_comments(table, path, root, dataset)
    for row in table.rows:
        if RUN_LENGTHS.match(table.cell(row, "label")):
            raise ValueError(f"line {row.line} has its mask as run lengths (RLE). {CONVERT_MASKS}")
    if not table.rows:
        raise ValueError("it has no row under its header. List the cases, or remove it to use the folders.")
    _look_at_cells(table, len(titles), path, dataset)
    image_titles = {titles[column] for column in places}
    for row in table.rows:
        if "annotated" in table.roles and any(row.cells[len(titles) :]):
            raise ValueError(f"line {row.line} has more cells than the header. Put its annotated classes in quotes.")
        cells = {title: cell for title, cell in found.by_title(row).items() if title not in image_titles}
        try:
            dataset.cases.append(replace(_row_case(row, table, root), cells=cells))
        except ValueError as error:
            raise ValueError(f"line {row.line}: {error}") from error
    return dataset


def _image_columns(titles: Sequence[str], modality: Sequence[str]) -> dict[int, int]:
    """Columns such as image, image2, or T1 where `modality` names it. Without those, all that name a sequence."""
    exact_names = [joined(name) for name in modality]
    keys = [channel_key(name) for name in modality]
    places = {}
    by_name = {}
    by_other_name = {}
    sequences = {}
    for column, title in enumerate(titles):
        words = title_words(title)
        is_image = bool(words) and role_of(words[0]) == "image"
        name = "_".join(words[1:] if is_image else words)
        if exact_names.count(name) == 1:
            by_name[column] = exact_names.index(name)
        elif is_image and name.isdecimal():
            places[column] = int(name)
        elif is_image and not name:
            places[column] = -1
        elif name and keys.count(channel_key(name)) == 1:
            by_other_name[column] = keys.index(channel_key(name))
        elif is_sequence(name):
            sequences[column] = column
    if len(places) < len(modality):  # beside an image column for each channel, a column called ADC is the user's
        places |= by_name
    if len(places) < len(modality):
        places |= {column: place for column, place in by_other_name.items() if place not in places.values()}
    return places or sequences


def _roles(titles: Sequence[str], taken: Collection[int]) -> dict[str, int]:
    roles: dict[str, int] = {}
    for column, title in enumerate(titles):
        role = "reference" if title == REFERENCE_TITLE else role_of(title)
        if role is None or column in taken:
            continue
        if role in roles and role != "name":
            raise ValueError(f"two columns could be the {role}, {titles[roles[role]]} and {title}. Rename one.")
        if role not in roles or folded(titles[roles[role]]) != "case":
            roles[role] = column
    return roles


def _drop_comments(table: _CaseTable, path: Path, root: Path, dataset: Dataset) -> None:
    """A row that starts with # is a comment. But if it names files that exist, the # may be part of a case's name."""
    with_files = {}
    for row in table.rows:
        if row.is_comment:
            written = [row.cell(column) for column in (*table.images, table.roles["label"])]
            if all(written):
                files = _listed_case(root, written[:-1], written[-1]).files
                if all(os.path.exists(file) for file in files):
                    with_files[row.line] = files
    plain = [row for row in table.rows if not row.is_comment]
    if len(with_files) > len(plain):  # the table numbers its cases #1, #2 and so on
        table.rows = [row for row in table.rows if not row.is_comment or row.line in with_files]
        return
    table.rows = plain
    reason = f"Their rows in {path.name} start with #, and are taken for comments. Remove the # to use a case."
    for line, files in with_files.items():
        dataset.unused += [Unused(file, reason, lost=True, detail=f"line {line}") for file in files]


def _look_at_cells(table: _CaseTable, width: int, path: Path, dataset: Dataset) -> None:
    """Some columns are known only by what they hold."""
    if "split" not in table.roles:  # a split under another title, such as phase
        for column in range(width):
            is_free = column not in table.roles.values() or column == table.roles.get("fold")
            if is_free and all(part_in(row.cell(column)) for row in table.rows):
                table.roles["split"] = column
                break
    flags = {folded(table.cell(row, "annotated")) for row in table.rows}
    if flags <= _YES_OR_NO and not flags <= {"", "1"}:
        del table.roles["annotated"]
        summary = f"The column annotated of {path.name} holds yes and no, and not classes, so it is not used."
        advice = "For partly labelled data, list each case's classes there, as in 'liver; spleen'."
        dataset.report("layout-guessed", "warning", summary, [path], advice)


def _row_case(row: Row, table: _CaseTable, root: Path) -> Case:
    written = table.cell(row, "split")
    part = part_in(written or table.cell(row, "fold"), is_split_column=True)  # a column of folds may mark the test set
    if folded(written) == "unlabelled":
        part = "unlabelled"
    if written and part is None:
        raise ValueError(f"the split is {written!r}, not train, val or test")
    images = [row.cell(column) for column in table.images]
    label = table.cell(row, "label")
    structures = {
        name: on_disk(root, row.cell(column)) for name, column in table.structures.items() if row.cell(column)
    }
    is_held_back = part in ("test", "unlabelled")
    if not all(images[: 1 if is_held_back else None]) or not (label or structures or is_held_back):
        raise ValueError("an image or the label is empty. Fill it in, or delete the row.")
    if label and structures:
        raise ValueError("it has both a label and single structures' masks. Keep one of the two.")
    case = _listed_case(root, list(filter(None, images)), label)
    return replace(
        _drawn_on(case, whole_number(table.cell(row, "reference"))),
        name=as_file_name(table.cell(row, "name"), case.images[0]) or case.name,
        structures=structures or case.structures,
        part=part,
        patient=table.cell(row, "patient") or None,
        annotated=annotated_in(table.cell(row, "annotated")),
        fold=fold_number(table.cell(row, "fold")),
    )


def _drawn_on(case: Case, channel: int | None) -> Case:
    """The case with the channel that its label was drawn on. A DICOM label then holds only that series' structures."""
    if channel is None or channel not in range(len(case.images)):
        return case
    label = case.label
    if label and is_dicom_file(label) and is_dicom(case.images[channel]):
        label = DicomPath.of(label, getattr(label, "files", [label]), scan=case.images[channel])
    return replace(case, label=label, reference=channel)
