"""The one reader of tables and of JSON, and what their titles and cells mean."""

import csv
import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segpilot.config import Config
from segpilot.datasets.cases import MAX_CASES, PART_WORDS, Case, Part
from segpilot.datasets.discovery.names import SHORT_PART_WORDS, folded, words_of
from segpilot.errors import ConfigError
from segpilot.files import read_text
from segpilot.text import as_text, did_you_mean, listed

TABLE_ENDINGS = (".csv", ".tsv")
UNREADABLE = (OSError, ValueError, RecursionError, csv.Error)  # what reading an odd text file can raise
MAX_BYTES = 32 * 2**20
MAX_ROWS_ABOVE_HEADER = 50
RUN_LENGTHS = re.compile(r"\b(\d{1,10} \d{1,10} ){3}\d")
CONVERT_MASKS = "segpilot doesn't read these. Convert them to a PNG or NIfTI mask for each scan, under the scan's name."
_TITLES = {  # by what the column holds
    "label": {"label", "labels", "mask", "masks", "seg", "segmentation", "gt"},
    "image": {"image", "images", "img", "scan", "volume", "nifti"},
    "split": {"split", "set", "subset", "partition"},
    "fold": {"fold"},
    "patient": {"patient", "subject"},
    "annotated": {"annotated"},
    "name": {"case", "id", "name"},
}
_FILLERS = {"path", "file", "filename", "filepath", "id", "name", "classes"}
_MORE_PART_WORDS: dict[str, Part] = {"holdout": "test", "heldout": "test", "tune": "validation", "tuning": "validation"}
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null"}


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    is_comment: bool = False

    def cell(self, column: int | None) -> str:
        """The text in a column. Empty if the table has no such column, or the row ends before it."""
        if column is None or column >= len(self.cells):
            return ""
        return self.cells[column]


@dataclass
class Table:
    above: list[Row]  # titles and notes
    header: Row
    rows: list[Row]

    def by_title(self, row: Row) -> dict[str, str]:
        return {title: row.cell(column) for column, title in enumerate(self.header.cells) if title}


def read_table(path: Path, is_header: Callable[[list[str]], object], delimiters: str = ",;\t|") -> Table | None:
    """A table as any spreadsheet saves it. None if no early row is a header, whichever delimiter parts the cells.

    Example:
        table = read_table(Path("cases.csv"), lambda cells: "case" in cells)
        names = [table.by_title(row)["case"] for row in table.rows]
    """
    text = read_text(path, MAX_BYTES)
    for delimiter in delimiters:
        rows = _rows(text, delimiter)
        above: list[Row] = []
        for header in itertools.islice(rows, MAX_ROWS_ABOVE_HEADER):
            if is_header(header.cells):
                below = (row for row in rows if row.cells != header.cells)
                return Table(above, header, list(itertools.islice(below, MAX_CASES + 1)))
            above.append(header)
    return None


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that aren't empty, with each cell stripped."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if "".join(cells).strip():
            yield Row(reader.line_num, [_unescaped(cell.strip()) for cell in cells], cells[0].lstrip()[:1] == "#")


def _unescaped(cell: str) -> str:
    """A cell as it was before segpilot wrote it: see `text.as_text`. A file's name may hold bytes that are no text."""
    if cell.startswith("'#") or (cell.startswith("'") and as_text(cell[1:]) == cell):
        cell = cell[1:]
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), cell)


class JsonObject(dict[str, Any]):
    """A JSON object whose keys are found in any letter case, and can't be repeated."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__()
        self.spelling: dict[str, str] = {}
        for written, value in pairs:
            key = folded(written)
            if key in self:
                raise ValueError(f'the key "{key}" is there twice')
            self[key] = value
            self.spelling[key] = written


def read_json(path: Path) -> Any:
    """The file's content, with a JsonObject for each object. Raises ValueError if it is no JSON."""
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise ValueError("it is empty")
    if sum(map(text.count, "{[:")) > 10 * MAX_CASES:  # before they take gigabytes as objects
        raise ValueError(f"it has more entries than the limit of {MAX_CASES:,} cases needs")
    if re.search(r"(?i)\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]", text.replace("\\\\", "")):
        raise ValueError("it holds a \\u escape that is no character")
    return json.loads(text, object_pairs_hook=JsonObject)


def title_words(title: str) -> list[str]:
    """The words of a column's title that matter: 'ImagePath' and 'image file *' leave image."""
    words = words_of(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=image)(?=\d)|[*:#]", " ", title))
    return [word for word in words if word not in _FILLERS] or words[-1:]


def role_of(title: str) -> str | None:
    """What a column of this title holds, as a key of _TITLES."""
    words = title_words(title)
    for role, titles in _TITLES.items():
        if len(words) == 1 and words[0] in titles:
            return role
    return None


def part_in(cell: str, is_split_column: bool = False) -> Part | None:
    """The part of the data set that a cell such as 'val' or 'Test set' names. Elsewhere, TS may be a hospital."""
    word = re.sub(r"(set|data)$", "", "".join(words_of(cell)))
    if is_split_column and word not in PART_WORDS:
        return SHORT_PART_WORDS.get(word) or _MORE_PART_WORDS.get(word)
    return PART_WORDS.get(word)


def whole_number(text: str) -> int | None:
    """The number in a cell, which pandas writes as 3.0 if the column has a gap. None for anything else."""
    number = re.fullmatch(r"(-?[0-9]{1,18})([.,]0+)?", folded(text))
    return int(number[1]) if number else None


def fold_number(text: str) -> int | None:
    """The fold in '3' or 'fold_3'. None for anything else, and for the -1 of a case that always trains."""
    number = _number_of_fold(text)
    return number if number is not None and number >= 0 else None


def is_mistyped_fold(text: str, part: Part | None) -> bool:
    """A case in no fold has an empty cell, -1, or the name of its `part`, such as 'test'. Other text is a mistake."""
    means_no_fold = folded(text) in (*_NO_VALUE, "none") or (part and part_in(text, is_split_column=True) == part)
    return not means_no_fold and _number_of_fold(text) is None


def _number_of_fold(text: str) -> int | None:
    return whole_number(re.sub(r"^fold[-_ ]?", "", folded(text)))


def annotated_in(text: str) -> tuple[str, ...] | None:
    """The classes in a cell such as 'liver; left kidney' or '1 2'. None, for all classes, if it is empty or 'all'."""
    text = text.strip()
    if folded(text) in ("", "all"):
        return None
    if folded(text) in ("none", "[]"):
        return ()
    classes = []
    for piece in re.split(r"[,;|+\n]", text.strip("[]{}")):
        name = " ".join(piece.strip().strip("'\"").split())
        numbers = [whole_number(word) for word in name.split()]
        if None in numbers:
            classes.append(name)
        else:
            classes += [str(number) for number in numbers]
    return tuple(classes)


def with_columns(cases: Sequence[Case], config: Config) -> list[Case]:
    """Give the cases the columns that the config asks for, with one type for each column."""
    wanted = dict.fromkeys(config.data.columns, "data.columns")
    if config.train.case_weights:
        wanted[config.train.case_weights] = "train.case_weights"
    used = [case for case in cases if case.is_used_with_label]
    chosen: dict[str, dict[str, Any]] = {case.name: {} for case in cases}
    for title, key in wanted.items():
        cells = _cells(used, title, key)
        values = _typed(cells, f"{key}: the column {title}")
        for name, value in values.items():
            chosen[name][title] = value
        if key == "train.case_weights":
            _check_weights(cells, title)
    return [replace(case, columns=chosen[case.name]) for case in cases]


def _cells(cases: Sequence[Case], title: str, key: str) -> dict[str, Any]:
    """A column's cells by case name."""
    titles = list(dict.fromkeys(written for case in cases for written in case.cells))
    if not titles:
        raise ConfigError(f"{key}: {title} must be a column of the table of cases. `segpilot init` writes that table.")
    spellings = [written for written in titles if folded(written) == folded(title)]
    spellings = spellings or [written for written in titles if role_of(title) and role_of(written) == role_of(title)]
    if not spellings:
        raise ConfigError(f"{key}: the datalist has {listed(titles, 12)}, but no {title}.{did_you_mean(title, titles)}")
    written = title if title in spellings else spellings[0]
    cells = {case.name: case.cells.get(written) for case in cases}
    empty = [name for name, cell in cells.items() if cell is None or folded(str(cell)) in _NO_VALUE]
    if empty:
        raise ConfigError(f"{key}: {title} has no value for {listed(empty, 4)}. Fill it in, or use data.exclude.")
    return cells


def _typed(cells: dict[str, Any], column: str) -> dict[str, Any]:
    """Whole numbers, numbers or lists of numbers if every cell is such; text if most cells are."""
    with suppress(ValueError, RecursionError):  # a table holds a list as text
        cells = {name: json.loads(cell) if repr(cell).startswith("'[") else cell for name, cell in cells.items()}
    if any(isinstance(cell, list | dict) for cell in cells.values()):
        lists = {name: list(map(_number, cell)) for name, cell in cells.items() if isinstance(cell, list)}
        lengths = {len(numbers) for numbers in lists.values()}
        if len(lists) < len(cells) or len(lengths) > 1 or any(None in numbers for numbers in lists.values()):
            raise ConfigError(f"{column} must hold numbers, text, or lists of equally many numbers.")
        return lists
    numbers = {name: _number(cell) for name, cell in cells.items()}
    with_text = [name for name, number in numbers.items() if number is None]
    if 2 * len(with_text) >= len(cells):
        return {name: unicodedata.normalize("NFC", str(cell)) for name, cell in cells.items()}
    if with_text:
        raise ConfigError(
            f"{column} holds numbers, but {cells[with_text[0]]!r:.60} for {with_text[0]}. Correct it, or, if the "
            "column is text, put a letter before each number."
        )
    with_comma = [cell for cell in map(str, cells.values()) if "," in cell]
    if with_comma and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        raise ConfigError(f"{column} has {with_comma[0]}, which can be read in two ways. Write it without the comma.")
    if all(number == int(number or 0) and abs(number or 0) < 2**53 for number in numbers.values()):
        return {name: int(number or 0) for name, number in numbers.items()}
    return numbers


def _number(cell: Any) -> float | None:
    try:
        number = float(folded(cell).replace(",", ".") if isinstance(cell, str) and "_" not in cell else cell + 0)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _check_weights(cells: dict[str, Any], title: str) -> None:
    for name, cell in cells.items():
        weight = _number(cell)
        if weight is None or weight < 0:
            raise ConfigError(f"train.case_weights: {title} is {cell!r:.60} for {name}. A weight is 0 or more.")
