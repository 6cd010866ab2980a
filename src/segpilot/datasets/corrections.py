"""The config's table of cases, `data.cases`: what the user has corrected there outranks what the folder suggests.

A hidden copy beside the table holds it as segpilot wrote it. Only by that copy can a row that the user has deleted be
told from a case that is new, and a corrected cell from one that should follow the data set's own lists.
"""

import itertools
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segpilot.config.schema import Data
from segpilot.datasets.cases import Case, Dataset, Unused, named_apart
from segpilot.datasets.discovery.datalists import mistyped_folds, read_datalist
from segpilot.datasets.discovery.names import folded
from segpilot.datasets.findings import Severity
from segpilot.datasets.patients import patient_of
from segpilot.datasets.splits import has_own_folds, patients_folds, with_drawn_folds
from segpilot.datasets.table import own_cells, table_text
from segpilot.errors import DataError
from segpilot.files import write_text
from segpilot.text import counted, listed

log = logging.getLogger(__name__)

_CELLS = (("images", "reference"), ("label", "structures"), ("patient",), ("part",), ("fold",), ("annotated",))


@dataclass
class _Row:
    """One case, in each place that knows it."""

    in_table: Case | None = None  # None if it is new, or if the user has deleted its row
    as_written: Case | None = None  # in the hidden copy
    found: Case | None = None  # in the folder today

    def corrected(self) -> list[str]:
        """The fields of the case that the user has set."""
        changed: list[str] = []
        for fields in _CELLS:
            now, before = ([getattr(case, name, None) for name in fields] for case in (self.in_table, self.as_written))
            if self.in_table and (now != before or self.as_written is None):
                changed += fields
        return changed

    def has_other_split(self) -> bool:
        """Whether the user has moved the case between training and validation, or has added it to either."""
        before, now = (case.part if case else None for case in (self.as_written, self.in_table))
        if self.as_written is None:
            return now in ("training", "validation")
        return before != now and "validation" in (before, now) and now != "test"

    def has_other_fold(self, has_hidden_copy: bool) -> bool:
        """Whether the user has set the case's fold. A row that they have added doesn't count."""
        before, now = (case.fold if case else None for case in (self.as_written, self.in_table))
        return before != now and (self.as_written is not None or not has_hidden_copy)


@dataclass(frozen=True)
class TableUpdate:
    """What the table and its hidden copy should hold from now on."""

    path: Path
    root: Path
    cases: list[Case]
    uncorrected: list[Case]
    before: list[Case]

    def save(self) -> None:
        """Write the table if its rows have changed. Where that fails, the run still has its own copy."""
        text = table_text(self.cases, self.root)
        old_text = table_text(self.before, self.root) if self.before else None
        if text == old_text:
            return
        try:
            ours = [content.encode(errors="backslashreplace") for content in (text, old_text or "")]
            if self.path.exists() and self.path.read_bytes() not in ours:  # titles and comments would be lost
                backups = (f"{self.path}.bak{number or ''}" for number in itertools.count())
                shutil.copy(self.path, next(name for name in backups if not os.path.lexists(name)))
            write_text(self.path, text)
            write_text(_hidden_copy(self.path), table_text(self.uncorrected, self.root))
        except OSError as error:
            log.warning("The table of cases can't be written to %s (%s). Set data.cases.", self.path, error.strerror)
        else:
            log.info("%s the table of cases, %s.", "Updated" if old_text else "Wrote", self.path)


def _hidden_copy(path: Path) -> Path:
    return path.with_name(f".{path.name}")


def apply_table(dataset: Dataset, excluded: Sequence[Case], data: Data) -> TableUpdate | None:
    """Make the table's cases the data set's, take in new ones, and draw the folds that are missing.

    Args:
        dataset: What was found in the folder, without the `excluded` cases.
        excluded: The cases of `data.exclude`. They keep their rows.
        data: The config's section.

    Returns:
        The table as it should be saved, or None if it isn't ours to write.
    """
    path = Path(data.cases or "")
    written, table, is_ours = _read_if_it_fits(dataset, data)
    unlabelled = [case for case in dataset.cases if case.part == "unlabelled"]
    rows = _rows(table, written, [case for case in (*dataset.cases, *excluded) if case.part != "unlabelled"])
    listed_rows = _without_gone_cases([row for row in rows if row.in_table], dataset, data)

    # Where the data set gives no split or no folds, the table has drawn ones. One correction makes them the user's.
    has_users_split = any(row.has_other_split() for row in listed_rows)
    has_users_folds = any(row.has_other_fold(is_ours) for row in listed_rows)
    kept_columns = ["name"]
    has_unfound_cases = any(row.found is None and row.as_written for row in listed_rows)  # their parts are the table's
    if (has_users_split or has_unfound_cases) and not any(case.part == "validation" for case in dataset.cases):
        kept_columns.append("part")
    if not has_own_folds(dataset):
        kept_columns.append("fold")
    merged = [(_merged(row, kept_columns, data), row) for row in listed_rows]

    excluded_names = {case.name for case in excluded}
    old = [case for case, row in merged if (row.found or case).name not in excluded_names]
    old = [case for case in old if not case.is_among(data.exclude)]
    rowless = [row for row in rows if not row.in_table and row.found and row.found.name not in excluded_names]
    new = _new_cases(rowless, path, bool(table) and not is_ours, dataset)
    if new and table:
        summary = (
            f"{counted(len(new), 'case')} that {path} doesn't list yet will be added. The others keep their parts."
        )
        dataset.report("cases-added", "note", summary, [case.images[0] for case in new])
    as_found = {case.name: case for case in named_apart(new, table, "new_")}
    new = _beside_their_patients(list(as_found.values()), merged)

    dataset.folds_are_drawn = "fold" in kept_columns and not has_users_folds
    if dataset.folds_are_drawn:
        # The table's folds don't follow data.folds and data.exclude, since those may be set for a single run.
        names = {case.name for case in old}
        left_out = [case for case in table if case.name not in names and case.fold is not None]
        count = _fold_count_of(written, table, data.folds)
        saved = with_drawn_folds([*old, *new, *left_out], count)[: len(old) + len(new)]
        cases = with_drawn_folds(saved, data.folds)
        _report_other_folds(cases, saved, dataset, data)
    else:
        saved = cases = [*old, *(_in_users_folds(new, old) if "fold" in kept_columns else new)]
    if has_users_folds:
        dataset.folds = []
    if any("images" in row.corrected() for row in listed_rows):
        dataset.channels_by_name = False  # the user has ordered them
    place_of = {_by_image(case): place for place, case in enumerate(dataset.cases)}  # sorting the rows changes nothing
    dataset.cases = sorted(cases, key=lambda case: place_of.get(_by_image(case), len(place_of))) + unlabelled
    if not is_ours or not cases:
        return None

    row_of = {row.in_table.name: row for row in rows if row.in_table}
    by_name = {case.name: case for case in table}  # cases that are excluded or gone keep their rows, for their return
    by_name |= {case.name: case for case in _with_first_fold_validating(saved)}
    uncorrected: list[Case | None] = []
    for name, case in by_name.items():
        if name in row_of:
            uncorrected.append(_uncorrected(case, row_of[name]))
        else:  # a new scan that has joined its patient in the test set counts as corrected, and so stays there
            uncorrected.append(as_found[name] if case.part == "test" else case)
    uncorrected += [row.as_written for row in rows if not row.in_table]  # the deleted rows
    return TableUpdate(path, Path(data.root), list(by_name.values()), list(filter(None, uncorrected)), table)


def _fold_count_of(written: list[Case], table: list[Case], wanted: int) -> int:
    """How many folds the table was drawn with. If it has none, or too few patients to tell, the `wanted` number."""
    count = 1 + max((case.fold for case in written if case.fold is not None), default=wanted - 1)
    patients = min(len({case.group for case in cases if case.fold is not None}) for cases in (written, table))
    return count if patients > count else max(count, wanted)


def _report_other_folds(cases: list[Case], saved: list[Case], dataset: Dataset, data: Data) -> None:
    if any(case.fold != row.fold for case, row in zip(cases, saved, strict=True)):
        summary = (
            f"The folds in {data.cases} don't divide the cases in use into {data.folds} parts, so this run draws its "
            "own. The table keeps its folds."
        )
        dataset.report("layout-guessed", "note", summary, advice="To have them drawn anew, empty its column fold.")


def _read_if_it_fits(dataset: Dataset, data: Data) -> tuple[list[Case], list[Case], bool]:
    """The cases of the hidden copy and of the table, and whether segpilot may write the table."""
    if not data.cases or not os.path.lexists(data.cases):
        return [], [], bool(data.cases)
    written, table = _read(Path(data.cases), Path(data.root))
    has_moved = {*map(_by_name, table)} <= {*map(_by_name, dataset.cases)}  # or the files were converted
    if dataset.cases and not has_moved and not any(os.path.exists(case.images[0]) for case in table):
        summary = f"{data.cases} lists none of the scans in {data.root}, so it is not used."
        severity: Severity = "note" if table == written else "warning"  # the user's corrections are not followed
        dataset.report("layout-guessed", severity, summary, advice="Delete it to have a new table made.")
        return [], [], False
    return written, table, bool(written)


def _without_gone_cases(rows: list[_Row], dataset: Dataset, data: Data) -> list[_Row]:
    """An uncorrected row is skipped once its files are gone, or the data set's list or the config leaves it out."""
    are_listed = bool(data.images or data.stacks is not None or (dataset.datalist and not dataset.channels_by_name))
    kept, gone = [], []
    for row in rows:
        assert row.in_table
        is_gone = row.found is None and (are_listed or not all(map(os.path.exists, row.in_table.files)))
        if is_gone and not row.corrected():
            gone.append(row.in_table.name)
        else:
            kept.append(row)
    if gone:
        summary = f"The data set no longer has {counted(len(gone), 'case')} of {data.cases}: {listed(gone, 5)}."
        dataset.report("layout-guessed", "note", summary, advice="Delete their rows, unless they will come back.")
    return kept


def _with_first_fold_validating(cases: list[Case]) -> list[Case]:
    """The table shows the split that a run gets without `data.fold`."""
    folds = [case.fold for case in cases if case.fold is not None and case.is_used_with_label]
    if not folds or any(case.part == "validation" for case in cases):
        return cases
    first = min(folds)
    return [
        replace(case, part="validation" if case.fold == first else "training") if case.is_used_with_label else case
        for case in cases
    ]


def _read(path: Path, root: Path) -> tuple[list[Case], list[Case]]:
    """The cases of the hidden copy, and of the table. The copy is written last, so it is read first."""
    written = read_datalist(_hidden_copy(path), root, ()).cases if _hidden_copy(path).exists() else []
    table = [case for case in read_datalist(path, root, ()).cases if case.part != "unlabelled"]
    if cause := mistyped_folds(table):
        raise DataError("file-unreadable", path, cause)
    by_files = {_by_files(case): case for case in written}
    table = [_with_leading_zeros(case, by_files.get(_by_files(case), case)) for case in table]
    if all(case.fold is None for case in table):  # an emptied column asks for new folds, and is no correction
        written = [replace(case, fold=None) for case in written]
    for name, count in Counter(folded(case.name) for case in table).items():
        if count > 1:
            raise DataError("file-unreadable", path, f"{count} rows are called {name}. Give each case its own name.")
    return written, table


def _with_leading_zeros(case: Case, as_written: Case) -> Case:
    """A spreadsheet that takes 007 for a number saves it as 7. That is no correction."""
    zeros = {cell.lstrip("0") or "0": cell for cell in (as_written.name, as_written.patient or "") if cell.isdecimal()}
    patient = case.patient and zeros.get(case.patient, case.patient)
    return replace(case, name=zeros.get(case.name, case.name), patient=patient)


def _rows(table: list[Case], written: list[Case], found: list[Case]) -> list[_Row]:
    rows = [_Row(in_table=case) for case in table]
    for place, cases in (("as_written", written), ("found", found)):
        for key in (_by_files, _by_image, _by_name):
            cases = _match(rows, cases, place, key)
        rows += [_Row(**{place: case}) for case in cases]
    return rows


def _match(rows: list[_Row], cases: list[Case], place: str, key: Callable[[Case], Hashable]) -> list[Case]:
    """Put each case into the row with the same key. Returns the cases that have no row yet."""
    open_rows = {
        key(known): row for row in rows if not getattr(row, place) and (known := row.as_written or row.in_table)
    }
    left_over = []
    for case in cases:
        if row := open_rows.pop(key(case), None):
            setattr(row, place, case)
        else:
            left_over.append(case)
    return left_over


def _by_files(case: Case) -> Hashable:
    return frozenset(map(os.path.abspath, case.files))


def _by_image(case: Case) -> Hashable:
    return os.path.abspath(case.images[0])


def _by_name(case: Case) -> Hashable:
    return folded(case.name)


def _merged(row: _Row, kept_columns: list[str], data: Data) -> Case:
    """The case as it is found today, with the table's `kept_columns`, and with all that the user has set."""
    in_table = row.in_table
    assert in_table
    found = row.found or in_table
    fields = [*kept_columns, *row.corrected()]
    case = replace(found, **{name: getattr(in_table, name) for name in fields})
    if "patient" in fields:
        patient = found.patient if data.group and row.found else patient_of(case, data)
        case = replace(case, patient=patient, patient_is_guessed=found.patient_is_guessed and patient == found.patient)
    return replace(case, cells=own_cells(in_table.cells) | found.cells | _corrected_columns(row))


def _corrected_columns(row: _Row) -> dict[str, str]:
    now, before = (own_cells(case.cells) if case else {} for case in (row.in_table, row.as_written))
    return {title: cell for title, cell in now.items() if cell != before.get(title, "")}


def _uncorrected(case: Case, row: _Row) -> Case | None:
    """The case for the hidden copy, in which the user's corrections must still show as differences."""
    if row.as_written is None:
        return None
    cells = case.cells | {title: row.as_written.cells.get(title) for title in _corrected_columns(row)}
    return replace(case, cells=cells, **{name: getattr(row.as_written, name) for name in row.corrected()})


def _new_cases(rowless: list[_Row], path: Path, is_closed: bool, dataset: Dataset) -> list[Case]:
    """The found cases that never had a row."""
    new = []
    for row in rowless:
        assert row.found
        if row.as_written:
            dataset.unused += [Unused(file, f"Their rows were deleted from {path}.") for file in row.found.files]
        elif is_closed:
            reason = f"They have no row in {path}, so they are left out."
            dataset.unused += [Unused(file, reason, lost=True) for file in row.found.files]
        else:
            new.append(row.found)
    return new


def _beside_their_patients(new: list[Case], old: list[tuple[Case, _Row]]) -> list[Case]:
    """A new scan goes where its patient's earlier ones are, even if the user has renamed that patient."""
    earlier = {row.found.patient: case for case, row in old if row.found} | {case.patient: case for case, _ in old}
    placed = []
    for case in new:
        if case.patient and (other := earlier.get(case.patient)):
            held_out = other.part if other.part in ("validation", "test") else None
            case = replace(case, part=case.part or held_out, fold=other.fold if case.fold is None else case.fold)
        placed.append(case)
    return placed


def _in_users_folds(new: list[Case], old: list[Case]) -> list[Case]:
    with_fold = [case for case in old if case.fold is not None]
    if not with_fold:
        return new
    labelled = [case for case in new if case.is_used_with_label]
    fold_of = patients_folds([*with_fold, *labelled], sorted({case.fold or 0 for case in with_fold}))
    return [replace(case, fold=fold_of.get(case.group)) for case in new]
