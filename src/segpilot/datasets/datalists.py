"""Cases from a list: Decathlon and BTCV JSON, nnU-Net's dataset.json, or a CSV file."""

import csv
import io
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segpilot.datasets.cases import MAX_CASES, PART_WORDS, Case, Dataset, Fold, Part
from segpilot.datasets.names import case_name, folded, joined, on_disk, words_of
from segpilot.errors import DataError
from segpilot.files import read_text
from segpilot.formats.readers import ending, find_volumes, stem

MAX_BYTES = 32 * 2**20
_COLUMNS = {
    "label": {"label", "labels", "mask", "masks", "seg", "segmentation", "gt"},
    "image": {"image", "images", "img", "scan", "volume", "nifti"},
    "part": {"split", "set", "subset", "partition"},
    "patient": {"patient", "subject"},
    "name": {"case", "id", "name"},
}
_FILLERS = {"path", "file", "filename", "filepath", "id", "name"}


def is_datalist(path: Path, modality: Sequence[str]) -> bool:
    try:
        if path.suffix.lower() == ".json":
            return any(PART_WORDS.get(key) or key == "channel_names" for key in _read_json(path))
        return path.suffix.lower() in (".csv", ".tsv") and bool(_table(path, modality))
    except (OSError, ValueError, TypeError, RecursionError, csv.Error):
        return False


def read_datalist(path: Path, root: Path, modality: Sequence[str]) -> Dataset:
    if not path.is_file():
        raise DataError("file-missing", path, "there is no such datalist. data.datalist is relative to data.root.")
    try:
        dataset = _from_json(path, root) if path.suffix.lower() == ".json" else _from_table(path, root, modality)
    except (OSError, ValueError, TypeError, RecursionError, csv.Error) as error:
        raise DataError("file-unreadable", path, f"can't be read as a datalist: {error}") from error
    return replace(dataset, datalist=path)


def read_folds(path: Path) -> list[Fold]:
    try:
        return [Fold(list(map(str, fold["train"])), list(map(str, fold["val"]))) for fold in _read_json(path)]
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f'expected a list of {{"train": [cases], "val": [cases]}} ({error!r})'
        raise DataError("file-unreadable", path, cause) from error


class _Object(dict[str, Any]):
    """A JSON object whose keys are found in any letter case, and can't be repeated."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__((folded(key), value) for key, value in pairs)
        self.spelling = {folded(key): key for key, _ in pairs}
        if len(self) < len(pairs):
            keys = [folded(key) for key, _ in pairs]
            raise ValueError(f'the key "{next(k for n, k in enumerate(keys) if k in keys[:n])}" is there twice')


def _read_json(path: Path) -> Any:
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise ValueError("it is empty")
    if sum(map(text.count, "{[:")) > 10 * MAX_CASES:  # before they take gigabytes as objects
        raise ValueError(f"it has more entries than the limit of {MAX_CASES:,} cases needs")
    return json.loads(text, object_pairs_hook=_Object)


def _from_json(path: Path, root: Path) -> Dataset:
    content = _read_json(path)
    if not isinstance(content, dict):
        raise ValueError('expected {"training": [{"image": ..., "label": ...}, ...]}')
    dataset = Dataset([])
    for key, entries in content.items():
        if key in PART_WORDS and entries:
            if not isinstance(entries, list) or len(entries) > MAX_CASES:
                raise ValueError(f'"{key}" must be a list of at most {MAX_CASES:,} cases')
            dataset.cases += [_json_case(entry, root, PART_WORDS[key]) for entry in entries]
    modality = content.get("channel_names") or content.get("modality")
    if isinstance(modality, dict):
        modality = [modality[key] for key in sorted(modality, key=int)]
    if modality:
        dataset.modality = [modality] if isinstance(modality, str) else [str(name) for name in modality]
    _read_label_table(content.get("labels") or [], dataset)
    return dataset


def _json_case(entry: Any, root: Path, part: Part) -> Case:
    fields = entry if isinstance(entry, dict) else {"image": entry}
    images: list[Any] = fields["image"] if isinstance(fields.get("image"), list) else [fields.get("image")]
    label = fields.get("label") if part != "test" else fields.get("label") or None
    files = [*images, label] if label or part != "test" else images
    if not images or not all(isinstance(file, str) and file.strip() for file in files):
        raise ValueError(f'each {part} case needs an "image" and a "label" file, but one is {entry!r:.200}')
    patient = fields.get("patient", fields.get("patient_id"))
    return _listed_case(root, images, label, part, None if patient is None else str(patient))


def _listed_case(root: Path, images: list[str], label: str | None, part: Part | None, patient: str | None) -> Case:
    paths = tuple(on_disk(root, image) for image in images)
    mask = on_disk(root, label) if label else None
    if len(paths) == 1 and not paths[0].exists() and (suffix := ending(paths[0])):
        # nnU-Net's lists leave out the channel numbers that its files have
        numbered = (paths[0].with_name(f"{stem(paths[0])}_{n:04}{suffix}") for n in itertools.count())
        paths = tuple(itertools.takewhile(Path.exists, numbered)) or paths
    name = case_name(paths, [] if mask and stem(mask).endswith("_0000") else ["0000"])
    if mask and mask.is_dir():
        structures = {stem(file): file for file in find_volumes(mask)}
        return Case(name, paths, None if structures else mask, structures, part, patient)
    return Case(name, paths, mask, part=part, patient=patient)


def _read_label_table(table: Any, dataset: Dataset) -> None:
    """Decathlon has {value: name}; nnU-Net has {name: value}, and {name: [values]} for regions."""
    if not isinstance(table, _Object):
        names = table if isinstance(table, list) else []
        first = 0 if names and re.fullmatch("back ?ground|bg", folded(str(names[0]))) else 1
        table = _Object([(str(value), name) for value, name in enumerate(names, first)])
    if all(key.isdigit() for key in table) or any(isinstance(v, str) and not v.isdigit() for v in table.values()):
        for key in (key for key in table if not re.fullmatch(r"-?\d+", key)):
            raise ValueError(f'"labels" must pair whole numbers with names, but has "{key}": {table[key]!r}')
        dataset.value_names = {int(key): str(name or "").strip() or f"class {key}" for key, name in table.items()}
        return
    for key, entry in table.items():
        values = [int(value) for value in (entry if isinstance(entry, list) else [entry])]
        if key == "ignore":
            dataset.ignore = int(entry)
        elif len(values) == 1:
            dataset.value_names[values[0]] = table.spelling[key]
        if key != "ignore" and values != [0]:
            dataset.regions[table.spelling[key]] = values
    if all(len(values) == 1 for values in dataset.regions.values()):
        dataset.regions = {}
    for region, values in sorted(dataset.regions.items(), key=lambda entry: len(entry[1])):
        for value in values:
            dataset.value_names.setdefault(value, f"{region} {value}")


def _table(path: Path, modality: Sequence[str]) -> tuple[list[str | None], list[tuple[int, list[str]]]]:
    """What each column holds, and the numbered rows below the header, wherever that stands."""
    text = read_text(path, MAX_BYTES)
    channels = [joined(name) for name in modality]
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for _, header in zip(range(50), rows, strict=False):
            roles = [_role(title, channels) for title in header]
            if "label" in roles and any(role and role.startswith("image") for role in roles):
                filled = (row for row in rows if "".join(row).strip() and row != header and row[0][:1] != "#")
                return roles, [(rows.line_num, row) for row in itertools.islice(filled, MAX_CASES + 1)]
    raise ValueError("it needs a header row with the columns image and label (split and patient are optional)")


def _role(title: str, channels: list[str]) -> str | None:
    words = words_of(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=image)(?=\d)|[*:]", " ", title))
    words = [word for word in words if word not in _FILLERS] or words[-1:]
    if words and words[0] in _COLUMNS["image"] and "_".join(words[1:]) in channels:
        words = words[1:]
    if "_".join(words) in channels and channels.count("_".join(words)) == 1:
        return f"image {channels.index('_'.join(words)):04}"
    if len(words) == 2 and words[0] in _COLUMNS["image"] and words[1].isdigit():
        return f"image {int(words[1]):04}"
    return next((role for role, titles in _COLUMNS.items() if len(words) == 1 and words[0] in titles), None)


def _from_table(path: Path, root: Path, modality: Sequence[str]) -> Dataset:
    roles, rows = _table(path, modality)
    for role in set(roles) - {None, "name"}:
        if roles.count(role) > 1:
            raise ValueError(f"two columns could be the {role}. Rename the one that isn't.")
    if not rows:
        raise ValueError("it has no row under its header. List the cases, or remove it to use the folders.")
    if len(rows) > MAX_CASES:
        raise ValueError(f"it has more than the limit of {MAX_CASES:,} cases")
    for column in (column for column, role in enumerate(roles) if role is None):  # a split under another title
        if "part" not in roles and all(folded("".join(row[column : column + 1])) in PART_WORDS for _, row in rows):
            roles[column] = "part"
    cases = []
    for line, row in rows:
        cells = {role: cell.strip() for role, cell in zip(roles, row + [""] * len(roles), strict=False) if role}
        images = [cells[role] for role in sorted(cells) if role.startswith("image")]
        part = PART_WORDS.get(folded(cells.get("part", "")))
        if cells.get("part") and part is None:
            raise ValueError(f"line {line}: the split is {cells['part']!r}, not train, val or test")
        if not all(images) or not (cells["label"] or part == "test"):
            raise ValueError(f"line {line}: an image or the label is empty. Fill it in, or delete the row.")
        case = _listed_case(root, images, cells["label"], part, cells.get("patient") or None)
        name = re.sub(r'[/\\:*?"<>|\x00-\x1f]', "_", cells.get("name", "")).lstrip(".")  # it names a mask
        cases.append(replace(case, name=name or case.name))
    return Dataset(cases)
