"""A split that stands apart from the files: a table or JSON of names, train.txt and val.txt, or nnU-Net's folds."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from segpilot.datasets.cases import MAX_CASES, PART_WORDS, Case, DataFolder, Dataset, Fold, Part
from segpilot.datasets.discovery.datalists import TABLE_SUFFIX
from segpilot.datasets.discovery.names import Words, on_disk, part_named_in, shown, words_of
from segpilot.datasets.discovery.tables import (
    MAX_BYTES,
    TABLE_ENDINGS,
    UNREADABLE,
    Row,
    Table,
    fold_number,
    is_mistyped_fold,
    part_in,
    read_json,
    read_table,
    role_of,
    title_words,
    whole_number,
)
from segpilot.datasets.findings import Cure, Finding, Severity, affected
from segpilot.datasets.splits import has_own_folds, has_own_split
from segpilot.errors import DataError
from segpilot.files import read_text
from segpilot.formats.readers import READERS, ending, stem
from segpilot.text import counted, listed

_ENDINGS = (*TABLE_ENDINGS, ".txt", ".list", ".lst", ".json")
_UNREAD_ENDINGS = (".xlsx", ".xls", ".ods", ".pkl", ".pickle")  # a split may be saved so, but isn't read
_HOW_TO_WRITE = "A split is a CSV file with a column of case names, and a column split with train, val or test."


@dataclass(frozen=True)
class Placement:
    """What a table says about one name."""

    name: str
    part: Part | None = None
    fold: int | None = None
    patient: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    unreadable: str = ""  # a cell such as 'external', where a part or a fold should stand

    @property
    def place(self) -> tuple[Part, int | None]:
        return self.part or "training", self.fold


@dataclass
class SplitTable:
    """One split, which may stand in several files."""

    files: list[Path]
    entries: list[Placement]
    by_case: dict[str, Placement] = field(default_factory=dict)
    contradicted: list[str] = field(default_factory=list)  # cases that it puts in two places

    def finding(
        self, severity: Severity, says: str, root: Path, advice: str = "", cures: Sequence[Cure] = ()
    ) -> Finding:
        summary = f"{listed(shown(file, root) for file in self.files)} {says}"
        return Finding("split-table", severity, summary, affected(self.files), advice, list(cures))


class CaseIndex:
    """Finds the cases that a table's cell means: by name, file, patient or folder, or by number alone."""

    def __init__(self, cases: Sequence[Case], root: Path) -> None:
        self._exact: dict[Words, list[str]] = {}
        self._wider: dict[Words, list[str]] = {}
        self._by_number: dict[int, list[str]] = {}
        for case in cases:
            words = tuple(words_of(case.name))
            paths = [PurePosixPath(shown(file, root)) for file in (*case.images, *case.label_files[:1])]
            self._add(self._exact, case, {words, *(_cell_words(path.as_posix()) for path in paths)})
            wider = {words[:length] for length in range(1, len(words))}  # a patient's name starts its scans' names
            wider |= {_cell_words(piece) for path in paths for piece in path.parts}
            wider.add(tuple(words_of(case.patient or "")))
            self._add(self._wider, case, wider)
            numbers = re.findall(r"[0-9]{1,18}", case.name)
            if len(numbers) == 1:
                self._by_number.setdefault(int(numbers[0]), []).append(case.name)
        self._most_per_patient = max(1, len(cases) // 2)

    @staticmethod
    def _add(index: dict[Words, list[str]], case: Case, keys: set[Words]) -> None:
        for key in keys - {()}:
            index.setdefault(key, []).append(case.name)

    def find(self, cell: str) -> list[str]:
        for text in (cell, PurePosixPath(cell.replace("\\", "/")).name):
            words = _cell_words(text)
            if words in self._exact:
                return self._exact[words]
            if 0 < len(self._wider.get(words, [])) <= self._most_per_patient:
                return self._wider[words]
        number = whole_number(cell)  # a spreadsheet turns 007 into 7
        if number is not None and len(self._by_number.get(number, [])) == 1:
            return self._by_number[number]
        return []


def _cell_words(text: str) -> Words:
    text = text.replace("\\", "/").removeprefix("./")
    without_ending = text[: len(text) - len(ending(Path(text)) or "")]
    return tuple(words_of(without_ending.replace("/", " ")))


def apply_split_tables(dataset: Dataset, folder: DataFolder) -> None:
    """Give the cases the split of a table in the folder, and report every table that isn't followed."""
    datalist = folder.config.data.datalist
    chosen = on_disk(folder.root, datalist) if datalist else None
    candidates = _candidates(folder, dataset)
    if chosen and chosen not in (dataset.datalist, *candidates):
        candidates.append(chosen)
    tables = _read_tables(candidates, CaseIndex(dataset.cases, folder.root))
    tables = [table for table in tables if table.by_case or _is_meant_as_a_table(table.files[0])]
    usable = [table for table in tables if table.by_case and not table.contradicted]

    if chosen and chosen != dataset.datalist:
        usable = [table for table in usable if chosen in table.files]
        if len(usable) != 1:
            cause = f"it lists no files, and doesn't give each case of this folder one part. {_HOW_TO_WRITE}"
            raise DataError("file-unreadable", chosen, cause)
    elif chosen or has_own_split(dataset):
        usable = []
    followed = max(usable, key=lambda table: len(table.by_case), default=None)
    if followed:
        _follow(followed, dataset, folder)
    for table in tables:
        if table is not followed:
            dataset.findings += _against(table, followed, dataset, folder)
    read = {file for table in tables for file in table.files}
    dataset.findings += _unread([file for file in candidates if file not in read], dataset, folder)


def is_split_table(path: Path) -> bool:
    """Whether a file gives a split by names, and lists no files of cases. Never raises."""
    return bool(_read_tables([path], CaseIndex([], path.parent)))


def read_saved_folds(root: Path) -> list[Fold]:
    """nnU-Net's splits_final.json, from the root or from its folder of preprocessed data. Empty if there is none."""
    raw = root.resolve()
    preprocessed = [os.environ.get("nnUNet_preprocessed"), raw.parent.parent / "nnUNet_preprocessed"]  # noqa: SIM112
    for place in (root, *(Path(folder, raw.name) for folder in preprocessed if folder)):
        path = place / "splits_final.json"
        if os.path.isfile(path):
            try:
                return _folds_in(read_json(path))
            except UNREADABLE as error:
                raise DataError("file-unreadable", path, f"can't be read as a split: {error}") from error
    return []


def _folds_in(content: object) -> list[Fold]:
    """The folds of nnU-Net's splits_final.json. Raises ValueError for any other content."""
    expected = ValueError('expected a list of folds, each as {"train": [cases], "val": [cases]}')
    if not isinstance(content, list):
        raise expected
    folds = []
    for fold in content:
        if not isinstance(fold, dict) or not all(isinstance(fold.get(part), list) for part in ("train", "val")):
            raise expected
        folds.append(Fold([str(name) for name in fold["train"]], [str(name) for name in fold["val"]]))
    return folds


def _candidates(folder: DataFolder, dataset: Dataset) -> list[Path]:
    """Text files in the root, in folders without volumes, or named like a split; not a scan's own notes."""
    with_volumes = {volume.parent for volume in folder.volumes}
    with_volumes |= {above for parent in with_volumes for above in parent.parents}
    volume_names = {stem(volume) for volume in folder.volumes}
    found = []
    for file in folder.files:
        if file.suffix.lower() not in (*_ENDINGS, *_UNREAD_ENDINGS) or file.stem in volume_names:
            continue
        if file in (dataset.datalist, folder.root / "splits_final.json") or file.name.endswith(TABLE_SUFFIX):
            continue
        if len(file.relative_to(folder.root).parts) > 3:
            continue
        if file.parent == folder.root or file.parent not in with_volumes or _is_named_like_a_split(file):
            found.append(file)
    return found


def _is_named_like_a_split(file: Path) -> bool:
    return bool(re.search(r"(?i)split|partition|(?<![a-z])folds?(?![a-z])", file.stem))


def _is_meant_as_a_table(file: Path) -> bool:
    """As opposed to a README that happens to use the words train and test."""
    return file.suffix.lower() in TABLE_ENDINGS or _is_named_like_a_split(file)


def _follow(table: SplitTable, dataset: Dataset, folder: DataFolder) -> None:
    root = folder.root
    unlisted = []
    for index, case in enumerate(dataset.cases):
        entry = table.by_case.get(case.name)
        if entry and case.label_files:
            dataset.cases[index] = replace(
                case,
                part=entry.part or case.part,
                fold=entry.fold,
                patient=case.patient or entry.patient,
                cells=entry.columns | case.cells,
            )
        elif case.part != "test":
            unlisted.append(case.images[0])

    tests = sum(entry.part == "test" for entry in table.by_case.values())
    kept_out = f" It keeps {counted(tests, 'test case')} out of training and validation." if tests else ""
    dataset.findings.append(table.finding("note", f"gives the split.{kept_out}", root))
    unknown = {name: entry.unreadable for name, entry in table.by_case.items() if entry.unreadable}
    if unknown:
        cells = listed(sorted(set(unknown.values())), 3)
        says = f"has {cells} for {listed(unknown, 3)}, and not train, val, test or the number of a fold."
        cure = Cure("they should stay out", {"data": {"exclude": [*folder.config.data.exclude, *unknown]}})
        dataset.findings.append(table.finding("error", says, root, cures=[cure]))
    if unlisted and any(entry.part not in ("validation", "test") for entry in table.entries):
        advice = "Give each train, val or test there, or list them in data.exclude."
        says = f"gives no part to {counted(len(unlisted), 'case')}, which will train."
        dataset.findings.append(replace(table.finding("warning", says, root, advice), affected=affected(unlisted)))


def _against(table: SplitTable, followed: SplitTable | None, dataset: Dataset, folder: DataFolder) -> Iterator[Finding]:
    """What is to be said of a table that isn't followed. Where the user hasn't chosen, it stops the run."""
    data, root = folder.config.data, folder.root
    severity: Severity = "note" if data.datalist or (has_own_folds(dataset) and not followed) else "error"
    if not table.by_case:
        advice = f"It has names such as {table.entries[0].name!r:.60}, and the cases such as {dataset.cases[0].name}."
        yield table.finding("warning", "looks like a split, but names none of the cases.", root, advice)
        return
    if table.contradicted:
        says = f"puts {listed(dict.fromkeys(table.contradicted), 3)} in two places, so it can't be followed."
        yield table.finding(severity, says, root, _HOW_TO_WRITE)
        return

    entries = [(case, table.by_case[case.name]) for case in dataset.cases if case.name in table.by_case]
    differing = [(case, entry) for case, entry in entries if case.part != "test" and _differs(case, entry)]
    if not differing:
        return
    in_use = followed.files[0] if followed else dataset.datalist
    says = f"has another split than {shown(in_use, root) if in_use else 'the folders'}."
    tests = [case.name for case, entry in differing if entry.part == "test"]
    cures = []
    if tests:
        says += f" Its test cases {listed(tests, 3)} would be trained or validated on."
    if tests and not followed:
        cures.append(Cure("its test cases should stay out", {"data": {"exclude": [*data.exclude, *tests]}}))
    if not data.images:
        for file in filter(None, (table.files[0], in_use)):
            cures.append(Cure(f"{file.name} is right", {"data": {"datalist": shown(file, root)}}, by_hand=True))
    if tests and severity == "note":
        severity = "warning" if data.datalist else "error"
    yield table.finding(severity, says, root, "Or move the outdated one away.", cures)


def _differs(case: Case, entry: Placement) -> bool:
    return (entry.part or "training") != (case.part or "training") or entry.fold not in (None, case.fold)


def _unread(files: Sequence[Path], dataset: Dataset, folder: DataFolder) -> Iterator[Finding]:
    """Files that look like a split or a datalist, but could not be read as one."""
    splits, lists = [], []
    for file in files:
        is_split = _is_named_like_a_split(file) and not has_own_split(dataset)
        with suppress(*UNREADABLE):
            if file.suffix.lower() == ".json" and is_split and file.is_file():
                read_json(file)
                is_split = False  # it holds something else
            elif file.suffix.lower() in TABLE_ENDINGS and file.parent == folder.root and file.is_file():
                text = read_text(file, MAX_BYTES).lower()
                if any(suffix in text for suffix in READERS):
                    lists.append(file)
        if is_split:
            splits.append(file)
    if splits:
        summary = "Some files are named like a split, but can't be read as one, so the cases are split at random."
        yield Finding("split-table", "warning", summary, affected(splits), _HOW_TO_WRITE)
    if lists and not dataset.datalist and not folder.config.data.images:
        summary = "A table names scans, but can't be read as a datalist, so the cases come from the folders."
        advice = "A datalist needs a header row with the columns image and label."
        yield Finding("file-unpaired", "warning", summary, affected(lists), advice)


def _read_tables(files: Sequence[Path], index: CaseIndex) -> list[SplitTable]:
    """The splits that these files hold, each with the cases that it names. Never raises."""
    tables = []
    lists: dict[Path, SplitTable] = {}  # train.txt and val.txt of one folder make one table
    for file in files:
        if file.suffix.lower() in _UNREAD_ENDINGS or not os.path.isfile(file):
            continue
        with suppress(*UNREADABLE):  # if it is named like a split, that is reported later
            if file.suffix.lower() == ".json":
                tables.append(SplitTable([file], _entries_in_json(read_json(file))))
            elif columns := _entries_in_columns(file, index):
                tables += [SplitTable([file], entries) for entries in columns]
            elif entries := _entries_in_list(file, index):
                table = lists.setdefault(file.parent, SplitTable([], []))
                table.files.append(file)
                table.entries += entries
    tables = [table for table in (*tables, *lists.values()) if table.entries]
    for table in tables:
        for entry in table.entries:
            for name in index.find(entry.name):
                if table.by_case.setdefault(name, entry).place != entry.place:
                    table.contradicted.append(name)
    return tables


def _entries_in_json(content: object) -> list[Placement]:
    """{"train": [names], "test": [names]}, {name: "train"}, or a list of folds as nnU-Net saves them."""
    if isinstance(content, list):
        folds = _folds_in(content)
        if len(folds) > 1:
            return [Placement(name, fold=number) for number, fold in enumerate(folds) for name in fold.validation]
        content = content[0] if folds else {}
    if not isinstance(content, dict):
        return []
    entries = []
    for key, value in content.items():
        if key in PART_WORDS and isinstance(value, list):
            if any(isinstance(item, dict | list) for item in value):  # a datalist
                return []
            entries += [Placement(str(name), PART_WORDS[key]) for name in value]
        elif isinstance(value, str) and part_in(value):
            entries.append(Placement(key, part_in(value)))
    return entries if len(entries) > 1 else []


def _entries_in_list(file: Path, index: CaseIndex) -> list[Placement]:
    """A case a line, in a file named after a part. Lines that name no case are notes, unless they are most."""
    part = part_named_in(file.stem)
    if part is None:
        return []
    lines = [line.strip() for line in read_text(file, MAX_BYTES).splitlines() if line.strip()][:MAX_CASES]
    entries = []
    for line in lines:
        first_cell = re.split(r"[,;\t|]", line)[0].strip("\"' ")
        if name := next(filter(index.find, (first_cell, line.split()[0])), None):
            entries.append(Placement(name, part))
    return entries if 2 * len(entries) >= len(lines) else []


def _entries_in_columns(file: Path, index: CaseIndex) -> list[list[Placement]]:
    """One list for each column that holds a split."""
    table = read_table(
        file, lambda cells: len(cells) > 1 and (_has_split_title(cells) or any(map(part_in, cells))), ",;\t| "
    )
    if table is None:
        return []
    parts = {column: part_in(title) for column, title in enumerate(table.header.cells) if part_in(title)}
    cells = [(row.cell(column), part) for row in table.rows for column, part in parts.items() if row.cell(column)]
    if len(set(parts.values())) > 1 and not any(part_in(cell) for cell, _ in cells):
        return [[Placement(cell, part) for cell, part in cells]]  # the columns train, val and test, with names below
    if not _has_split_title(table.header.cells):  # that was the first row of cases
        titles = [row for row in table.above if len(row.cells) > 1]
        table = Table([], titles[-1] if titles else Row(0, []), [table.header, *table.rows])
    return list(_entries_beside_names(table, index))


def _has_split_title(cells: list[str]) -> bool:
    return not {"split", "fold"}.isdisjoint(map(role_of, cells))


def _entries_beside_names(table: Table, index: CaseIndex) -> Iterator[list[Placement]]:
    header = table.header
    rows = [row for row in table.rows if len(row.cells) > 1]
    width = min(max((len(row.cells) for row in rows), default=0), 1000)
    roles = [role_of(header.cell(column)) for column in range(width)]
    part_columns = []
    for column in range(width):
        parts = sum(part_in(row.cell(column), roles[column] == "split") is not None for row in rows)
        if parts and (roles[column] == "split" or 2 * parts > len(rows)):
            part_columns.append(column)
    fold_columns = [column for column in range(width) if roles[column] == "fold" and column not in part_columns]
    others = [column for column in range(width) if column not in (*part_columns, *fold_columns)]
    if not others or not (part_columns or fold_columns):
        return

    names = max(others, key=lambda column: _fitness_as_names(column, header, rows, index))
    patients = roles.index("patient") if "patient" in roles else None
    folds = fold_columns[0] if fold_columns else None
    for parts_column in part_columns or fold_columns[:1]:
        entries = []
        for row in rows:
            entry = Placement(row.cell(names), part_in(row.cell(parts_column), True), fold_number(row.cell(folds)))
            if is_mistyped_fold(row.cell(folds), entry.part):
                entry = replace(entry, unreadable=row.cell(folds))
            if part_columns and not entry.part and row.cell(parts_column):
                entry = replace(entry, unreadable=row.cell(parts_column))
            if entry.part or entry.fold is not None or entry.unreadable:
                entries.append(replace(entry, patient=row.cell(patients) or None, columns=table.by_title(row)))
        yield entries if any(entry.part or entry.fold is not None for entry in entries) else []


def _fitness_as_names(column: int, header: Row, rows: list[Row], index: CaseIndex) -> tuple[int, int]:
    """How many cases a column names, and in how many different cells. Ages and row numbers name none."""
    cells = {row.cell(column) for row in rows}
    title = " ".join([header.cell(column), *title_words(header.cell(column))])
    is_titled_as_names = bool(re.search(r"(?i)id\b|case|name|patient|subject|participant|image|file|scan", title))
    if header.cells and not is_titled_as_names:
        cells = {cell for cell in cells if whole_number(cell) is None}
    found = [index.find(cell) for cell in cells]
    return len({name for names in found for name in names}), sum(map(bool, found)) + is_titled_as_names
