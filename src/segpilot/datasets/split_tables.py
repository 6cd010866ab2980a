"""A split that stands apart from the files: a table of case names, a JSON of names, or train.txt and val.txt."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from segpilot.datasets.cases import MAX_CASES, PART_WORDS, Case, DataFolder, Dataset, Part, Reading, Remark
from segpilot.datasets.datalists import TABLE_ENDINGS, UNREADABLE
from segpilot.datasets.entries import MAX_BYTES, fold_number, whole_number
from segpilot.datasets.json_lists import folds_in, read_json
from segpilot.datasets.names import Words, on_disk, part_named_in, shown, words_of
from segpilot.datasets.splits import has_own_split
from segpilot.datasets.tables import DELIMITERS, MAX_ROWS_ABOVE_HEADER, Row, part_in, read_rows, role_of, title_words
from segpilot.errors import DataError
from segpilot.files import read_text
from segpilot.formats.readers import READERS, ending, stem
from segpilot.text import counted, listed

_LIST_ENDINGS = (".txt", ".list", ".lst")
_ENDINGS = (*TABLE_ENDINGS, *_LIST_ENDINGS, ".json")
_UNREAD_ENDINGS = (".xlsx", ".xls", ".ods", ".pkl", ".pickle")
_HOW_TO_WRITE = "A split is a CSV file with a column of case names, and a column split with train, val or test."


@dataclass(frozen=True)
class Entry:
    """What a table says about one name."""

    name: str
    part: Part | None = None
    fold: int | None = None
    patient: str | None = None


@dataclass
class SplitTable:
    files: list[Path]
    entries: list[Entry]
    by_case: dict[str, Entry] = field(default_factory=dict)
    contradicted: list[str] = field(default_factory=list)  # cases that it puts in two places

    def places(self) -> dict[str, tuple[Part | None, int | None]]:
        return {name: (entry.part, entry.fold) for name, entry in self.by_case.items()}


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


def is_split_table(path: Path) -> bool:
    """Whether a file gives a split by names, and lists no files of cases. Never raises."""
    return any(table.entries for table in _tables_in([path], CaseIndex([], path.parent)))


def apply_split_tables(dataset: Dataset, folder: DataFolder, files: Sequence[Path]) -> None:
    """Give the cases the split of a table among `files`, and remark on every table that isn't followed."""
    index = CaseIndex(dataset.cases, folder.root)
    datalist = folder.config.data.datalist
    chosen = on_disk(folder.root, datalist) if datalist else None
    candidates = _candidates(files, folder, dataset)
    if chosen and chosen != dataset.datalist and chosen not in candidates:
        candidates.append(chosen)
    tables = _tables_in(candidates, index)
    for table in tables:
        _find_cases(table, index)
    usable = [table for table in tables if table.by_case and not table.contradicted]

    followed = None
    if chosen and chosen != dataset.datalist:
        followed = _the_chosen_one(chosen, usable)
    elif usable and not chosen and not has_own_split(dataset):
        agree = all(table.places() == usable[0].places() for table in usable)
        followed = usable[0] if agree else None
    if followed:
        _follow(followed, dataset, folder.root)
    for table in tables:
        if table is not followed:
            _remark_on_unfollowed(table, dataset, folder, chosen_by_user=chosen is not None)
    read = {file for table in tables for file in table.files}
    unread = [file for file in candidates if file not in read]
    _remark_on_unread_splits(unread, dataset)
    if not dataset.datalist and not folder.config.data.images:
        _remark_on_unread_lists([file for file in unread if file.parent == folder.root], dataset)


def _candidates(files: Sequence[Path], folder: DataFolder, dataset: Dataset) -> list[Path]:
    """Text files in the root, in folders without volumes, or named like a split; not a scan's own notes."""
    with_volumes = {volume.parent for volume in folder.volumes}
    with_volumes |= {above for parent in with_volumes for above in parent.parents}
    volume_names = {stem(volume) for volume in folder.volumes}
    found = []
    for file in files:
        if file.suffix.lower() not in (*_ENDINGS, *_UNREAD_ENDINGS) or file.stem in volume_names:
            continue
        if file in (dataset.datalist, folder.root / "splits_final.json"):
            continue
        if len(file.relative_to(folder.root).parts) > 3:
            continue
        if file.parent == folder.root or file.parent not in with_volumes or _is_named_like_a_split(file):
            found.append(file)
    return found


def _is_named_like_a_split(file: Path) -> bool:
    return bool(re.search(r"(?i)split|partition|(?<![a-z])folds?(?![a-z])", file.stem))


def _tables_in(files: Sequence[Path], index: CaseIndex) -> list[SplitTable]:
    tables = []
    lists: dict[Path, SplitTable] = {}  # train.txt and val.txt of one folder make one table
    for file in files:
        try:
            if file.suffix.lower() in _UNREAD_ENDINGS or not file.is_file():
                continue
            if file.suffix.lower() == ".json":
                tables.append(SplitTable([file], _entries_in_json(read_json(file))))
                continue
            text = read_text(file, MAX_BYTES)
            columns = list(_entries_in_columns(text, index))
            tables += [SplitTable([file], entries) for entries in columns]
            part = part_named_in(file.stem)
            if part and not columns:
                entries = _entries_in_list(text, part, index)
                if entries:
                    table = lists.setdefault(file.parent, SplitTable([], []))
                    table.files.append(file)
                    table.entries += entries
        except UNREADABLE:  # if it is named like a split, that is reported later
            continue
    return [table for table in (*tables, *lists.values()) if table.entries]


def _entries_in_json(content: object) -> list[Entry]:
    """{"train": [names], "test": [names]}, {name: "train"}, or a list of folds as nnU-Net saves them."""
    if isinstance(content, list):
        folds = folds_in(content)
        if len(folds) > 1:
            return [Entry(name, fold=number) for number, fold in enumerate(folds) for name in fold.validation]
        content = content[0] if folds else {}
    if not isinstance(content, dict):
        return []
    entries = []
    for key, value in content.items():
        if key in PART_WORDS and isinstance(value, list):
            if any(isinstance(item, dict | list) for item in value):  # a datalist
                return []
            entries += [Entry(str(name), PART_WORDS[key]) for name in value]
        elif isinstance(value, str) and part_in(value):
            entries.append(Entry(key, part_in(value)))
    return entries if len(entries) > 1 else []


def _entries_in_list(text: str, part: Part, index: CaseIndex) -> list[Entry]:
    """A case a line. Lines that name no case are headers or notes, unless they are most."""
    lines = [line.strip() for line in text.splitlines() if line.strip()][:MAX_CASES]
    entries = []
    for line in lines:
        first_cell = re.split(r"[,;\t|]", line)[0].strip("\"' ")
        for name in (first_cell, line.split()[0]):
            if index.find(name):
                entries.append(Entry(name, part))
                break
    return entries if 2 * len(entries) >= len(lines) else []


def _entries_in_columns(text: str, index: CaseIndex) -> Iterator[list[Entry]]:
    """One list for each column that holds a split."""
    for delimiter in (*DELIMITERS, " "):
        rows = [row for row in itertools.islice(read_rows(text, delimiter), 2 * MAX_CASES) if len(row.cells) > 1]
        if not rows:
            continue
        side_by_side = _entries_under_part_titles(rows)
        if side_by_side:
            yield side_by_side
            return
        header = _header(rows)
        body = [row for row in rows if header is None or (row.line > header.line and row.cells != header.cells)]
        found = list(_entries_beside_names(header or Row(0, []), body, index))
        if found:
            yield from found
            return


def _header(rows: list[Row]) -> Row | None:
    """The last row above the first part word, or the row with the title fold."""
    previous = None
    for row in rows[:MAX_ROWS_ABOVE_HEADER]:
        if {"split", "fold"} & set(map(role_of, row.cells)):
            return row
        if any(map(part_in, row.cells)):
            return previous
        previous = row
    return None


def _entries_under_part_titles(rows: list[Row]) -> list[Entry]:
    """The columns train, val and test, each with names below."""
    parts = {column: part_in(title) for column, title in enumerate(rows[0].cells) if part_in(title)}
    if len(set(parts.values())) < 2 or any(part_in(row.cell(column)) for row in rows[1:] for column in parts):
        return []
    return [Entry(row.cell(column), part) for row in rows[1:] for column, part in parts.items() if row.cell(column)]


def _entries_beside_names(header: Row, rows: list[Row], index: CaseIndex) -> Iterator[list[Entry]]:
    width = min(max((len(row.cells) for row in rows), default=0), 1000)
    roles = [role_of(header.cell(column)) for column in range(width)]
    part_columns = []
    for column in range(width):
        parts = sum(part_in(row.cell(column)) is not None for row in rows)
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
            entry = Entry(row.cell(names), part_in(row.cell(parts_column)), fold_number(row.cell(folds)))
            if entry.part or entry.fold is not None:
                entries.append(replace(entry, patient=row.cell(patients) or None))
        yield entries


def _fitness_as_names(column: int, header: Row, rows: list[Row], index: CaseIndex) -> tuple[int, int]:
    """How many cases a column names, and in how many different cells. Ages and row numbers name none."""
    cells = {row.cell(column) for row in rows}
    title = " ".join([header.cell(column), *title_words(header.cell(column))])
    is_titled_as_names = bool(re.search(r"(?i)id\b|case|name|patient|subject|participant|image|file|scan", title))
    if header.cells and not is_titled_as_names:
        cells = {cell for cell in cells if whole_number(cell) is None}
    found = [index.find(cell) for cell in cells]
    return len({name for names in found for name in names}), sum(map(bool, found)) + is_titled_as_names


def _find_cases(table: SplitTable, index: CaseIndex) -> None:
    for entry in table.entries:
        for name in index.find(entry.name):
            earlier = table.by_case.setdefault(name, entry)
            if (earlier.part, earlier.fold) != (entry.part, entry.fold):
                table.contradicted.append(name)


def _the_chosen_one(path: Path, usable: list[SplitTable]) -> SplitTable:
    chosen = [table for table in usable if path in table.files]
    if len(chosen) != 1:
        cause = f"it lists no files, and doesn't give each case of this folder one part. {_HOW_TO_WRITE}"
        raise DataError("file-unreadable", path, cause)
    return chosen[0]


def _names_of(table: SplitTable, root: Path) -> str:
    return listed(shown(file, root) for file in table.files)


def _follow(table: SplitTable, dataset: Dataset, root: Path) -> None:
    cases = []
    unlisted = []
    for case in dataset.cases:
        entry = table.by_case.get(case.name)
        if entry and case.label_files:
            part = entry.part or case.part
            case = replace(case, part=part, fold=entry.fold, patient=case.patient or entry.patient)
        elif case.part != "test":
            unlisted.append(case)
        cases.append(case)
    dataset.cases = cases

    tests = sum(entry.part == "test" for entry in table.by_case.values())
    summary = f"The split is that of {_names_of(table, root)}."
    if tests:
        summary += f" It keeps {counted(tests, 'test case')} out of training and validation."
    dataset.remarks.append(Remark("split-table", "note", summary, table.files))
    lists_training = any(entry.part not in ("validation", "test") for entry in table.entries)
    if unlisted and lists_training:
        summary = f"{_names_of(table, root)} gives no part to {counted(len(unlisted), 'case')}, which will train."
        advice = "Give each train, val or test there, or list them in data.exclude."
        dataset.remarks.append(Remark("split-table", "warning", summary, [case.images[0] for case in unlisted], advice))


def _remark_on_unfollowed(table: SplitTable, dataset: Dataset, folder: DataFolder, chosen_by_user: bool) -> None:
    names = _names_of(table, folder.root)
    if not table.by_case:
        summary = f"{names} looks like a split, but names none of the cases, so it is not followed."
        advice = f"It has names such as {table.entries[0].name!r:.60}, and the cases such as {dataset.cases[0].name}."
        dataset.remarks.append(Remark("split-table", "warning", summary, table.files, advice))
        return
    if table.contradicted:
        summary = f"{names} puts {listed(dict.fromkeys(table.contradicted), 3)} in two places, so it is not followed."
        dataset.remarks.append(Remark("split-table", "warning", summary, table.files, _HOW_TO_WRITE))
        return

    listed_cases = [case for case in dataset.cases if case.name in table.by_case and case.part != "test"]
    tests = [case for case in listed_cases if table.by_case[case.name].part == "test"]
    differing = [case for case in listed_cases if _differs(case, table.by_case[case.name])]
    if not differing:
        return
    summary = f"{names} has another split than the one in use, and is not followed."
    if tests:
        summary += f" Its test cases {listed((case.name for case in tests), 3)} are trained or validated on."
    readings = []
    if tests:
        excluded = [*folder.config.data.exclude, *(case.name for case in tests)]
        readings.append(Reading("its test cases should stay out", {"data": {"exclude": excluded}}))
    if not folder.config.data.images:
        readings.append(Reading("its split is right", {"data": {"datalist": shown(table.files[0], folder.root)}}))
    is_settled = not tests and (chosen_by_user or bool(dataset.folds))
    dataset.remarks.append(
        Remark("split-table", "note" if is_settled else "warning", summary, table.files, "", readings)
    )


def _differs(case: Case, entry: Entry) -> bool:
    return (entry.part or "training") != (case.part or "training") or entry.fold not in (None, case.fold)


def _remark_on_unread_lists(files: Sequence[Path], dataset: Dataset) -> None:
    """Tables that name scans may hold the cases that the user means."""
    tables = [file for file in files if file.suffix.lower() in TABLE_ENDINGS and _names_scans(file)]
    if tables:
        summary = "A table names scans, but can't be read as a datalist, so the cases come from the folders."
        advice = "A datalist needs a header row with the columns image and label."
        dataset.remarks.append(Remark("file-unpaired", "warning", summary, tables, advice))


def _names_scans(table: Path) -> bool:
    try:
        text = read_text(table, MAX_BYTES).lower() if table.is_file() else ""
    except UNREADABLE:
        return False
    return any(suffix in text for suffix in READERS)


def _remark_on_unread_splits(files: Sequence[Path], dataset: Dataset) -> None:
    if has_own_split(dataset):
        return
    unread = [file for file in files if _is_named_like_a_split(file)]
    unread = [file for file in unread if file.suffix.lower() != ".json" or not _holds_json(file)]
    if unread:
        summary = "Some files are named like a split, but can't be read as one, so the cases are split at random."
        dataset.remarks.append(Remark("split-table", "warning", summary, unread, _HOW_TO_WRITE))


def _holds_json(file: Path) -> bool:
    try:
        read_json(file)
    except UNREADABLE:
        return False
    return True
