"""Masks: which files are masks, whose they are, and whether a case's several are structures or versions."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segpilot.datasets.cases import Case
from segpilot.datasets.discovery.names import Name, Words, case_name
from segpilot.datasets.discovery.pairing import Group, pair
from segpilot.errors import DataError, SegpilotError
from segpilot.formats.readers import is_picture, open_label_file, open_volume, stem
from segpilot.formats.structure_names import structure_key
from segpilot.text import listed

MAX_VERSIONS = 8  # more masks per case than this are structures, and aren't opened here
MOST_PICTURES_COMPARED = 30
MOST_FAMILIES = 200  # kinds of file, of which one each is opened to find the masks
_APPROVED, _DRAFT = ("final",), ("original",)  # MONAI Label's folders, for approved masks and a model's proposals
# These words only make segpilot ask which mask is the label.
_VERSION_WORD = re.compile(
    r"(rater|reader|observer|annotator|expert|radiologist|version|round)\d*|v\d+"
    r"|auto|automatic|manual|old|new|corrected|revised|backup|copy|final|original|drafts?"
)


def approved_version(groups: list[Group]) -> Words | None:
    """The kind of mask that supersedes the others, if the data set is one of MONAI Label's."""
    kinds = {rest for group in groups for rest in group.labels}
    return _APPROVED if {_APPROVED, _DRAFT} <= kinds else None


def is_draft(rest: Words) -> bool:
    return rest == _DRAFT


def label_map_among(groups: list[Group]) -> tuple[Words, dict[int, str]] | None:
    """The kind of mask that holds all the others as its classes, and the names that they give its values."""
    fullest = max(groups, key=lambda group: len(group.labels), default=Group(()))
    if not 3 <= len(fullest.labels) <= MAX_VERSIONS:
        return None
    with suppress(DataError, ValueError, IndexError):  # the preflight reports a damaged file, or one on another grid
        masks = {kind: _Mask.read(name.path) for kind, name in fullest.labels.items()}
        whole = max(masks, key=lambda kind: masks[kind].voxels)
        union = np.bitwise_or.reduce([mask.bits for kind, mask in masks.items() if kind != whole])
        if not masks[whole].has_several_values or _count(union ^ masks[whole].bits) > 0.02 * masks[whole].voxels:
            return None
        complete = [fullest]
        if is_picture(fullest.labels[whole].path):  # whose grey may be 127 in one and 128 in the next
            complete = [group for group in groups if group.labels.keys() == masks.keys()][:MOST_PICTURES_COMPARED]
        names = _names_of_values(complete, whole)
        if len(set(names.values())) == len(masks) - 1:
            return whole, names
    return None


def _names_of_values(groups: list[Group], whole: Words) -> dict[int, str]:
    """Each value of the label maps is named after the mask in which most of its voxels lie."""
    shared_words = set(whole).intersection(*groups[0].labels)
    voxels: dict[int, Counter[str]] = {}
    for group in groups:
        arrays = {kind: open_label_file(name.path, None).read() for kind, name in group.labels.items()}
        values = np.rint(arrays.pop(whole))
        for kind, mask in arrays.items():
            name = " ".join(word for word in kind if word not in shared_words)
            for value, count in zip(*np.unique(values[mask > 0.5], return_counts=True), strict=True):
                voxels.setdefault(int(value), Counter())[name] += count
    return {value: counts.most_common(1)[0][0] for value, counts in sorted(voxels.items()) if value}


def why_not_structures(groups: list[Group]) -> str | None:
    """What shows that a case's masks are versions of one label. None if they can be one structure each."""
    kinds = Counter(rest for group in groups for rest in group.labels)
    if len(kinds) > MAX_VERSIONS:
        return None
    if all("".join(rest).isdigit() for rest in kinds):
        return "only numbers tell them apart"
    alike: dict[Words, list[str]] = {}
    for rest in kinds:
        alike.setdefault(without_version(rest), []).append("_".join(rest))
    for versions in alike.values():
        if len(versions) > 1:
            return f"{listed(sorted(filter(None, versions)))} are named like versions"

    with_several = [group for group in groups if len(group.labels) > 1]
    for group in with_several[:2]:
        try:
            cause = _why_not_by_content([name.path for name in group.labels.values()])
        except DataError:  # the preflight's scan reports the file
            continue
        if cause:
            return cause
    return None


def without_version(rest: Words) -> Words:
    """rater_a_liver and liver_v2 leave liver."""
    words = []
    after_version_word = False
    for word in rest:
        is_version_word = bool(_VERSION_WORD.fullmatch(word))
        is_its_number = after_version_word and (len(word) == 1 or word.isdigit())
        if not is_version_word and not is_its_number:
            words.append(word)
        after_version_word = is_version_word
    return tuple(words)


@dataclass(frozen=True)
class _Mask:
    name: str
    bits: np.ndarray  # one for each voxel, set in the foreground
    has_several_values: bool

    @property
    def voxels(self) -> int:
        return _count(self.bits)

    @classmethod
    def read(cls, path: Path) -> "_Mask":
        bits = []
        extremes = set()
        for _, slab in open_label_file(path, None).slabs():
            values = slab.ravel(order="F")
            inside = np.abs(values) > 0.5
            bits.append(np.packbits(inside))
            if inside.any():
                extremes |= {np.rint(values[inside].min()), np.rint(values[inside].max())}
        return cls(f"{path.parent.name}/{path.name}", np.concatenate(bits), len(extremes) > 1)


def _count(bits: np.ndarray) -> int:
    return int(np.bitwise_count(bits).sum())


def _why_not_by_content(paths: list[Path]) -> str | None:
    masks = [_Mask.read(path) for path in paths]
    for mask in masks:
        if mask.has_several_values:
            return f"{mask.name} holds several classes"
    for first, second in itertools.combinations(masks, 2):
        if first.bits.shape != second.bits.shape:
            continue
        sizes = [first.voxels, second.voxels]
        overlap = _count(first.bits & second.bits)
        if not overlap:
            continue
        dice = 2 * overlap / sum(sizes)
        is_nested = overlap > 0.98 * min(sizes)  # as a tumour lies within its organ
        if dice > (0.85 if is_nested else 0.5):
            return f"{first.name} and {second.name} cover nearly the same voxels (Dice {dice:.2f})"
    return None


def lie_apart(first: Path, second: Path) -> bool:
    """Whether two masks mark different things, as two lesions do, and not the same, or one within the other."""
    with suppress(DataError, ValueError):  # the preflight reports a damaged label
        masks = _Mask.read(first), _Mask.read(second)
        return masks[0].voxels > 0 and 2 * _count(masks[0].bits & masks[1].bits) <= min(mask.voxels for mask in masks)
    return False


def masks_by_voxels(names: Sequence[Name]) -> set[Name]:
    """The files of those kinds that hold masks, to judge by one file of each kind. Empty if all or none do."""
    kinds_of: list[Callable[[Path], str]] = [
        lambda path: re.sub(r"\d+", "#", str(path.parent / stem(path))),
        lambda path: str(path.parent),
        stem,
    ]
    for kind_of in kinds_of:
        families = defaultdict(list)
        for name in names:
            families[kind_of(name.path)].append(name)
        if len(families) <= min(MOST_FAMILIES, len(names) * 2 / 3):
            of_masks = [family for family in families.values() if holds_mask(family[0].path)]
            if 0 < len(of_masks) < len(families):
                return {name for family in of_masks for name in family}
    return set()


def holds_mask(path: Path, if_unreadable: bool = False) -> bool:
    """Whether a file's voxels are a mask's. In a mask most neighbours are equal; in a scan, noise makes them differ."""
    equal = 0
    different = 0
    try:
        for _, slab in open_volume(path).slabs():
            left, right = slab[:-1], slab[1:]
            inside = (left > 0) & (right > 0)
            differing = int(np.count_nonzero(inside & (left != right)))
            different += differing
            equal += int(np.count_nonzero(inside)) - differing
    except DataError:
        return if_unreadable
    return equal >= different


def find_masks(root: Path, files: Sequence[Path], structures: Sequence[str]) -> tuple[dict[Name, Case], list[Path]]:
    """Each mask as a case without a scan, under the name that pairs it; and the masks of other structures.

    The files that are named after `structures` make one case together.
    """
    keys = set(map(structure_key, structures))
    masks: dict[Name, Case] = {}
    by_structure: dict[Words, Case] = {}
    for file in sorted(files):
        plain = file.with_suffix(".nii") if file.suffix.lower() == ".dcm" else file  # an ending that names leave out
        name = replace(Name.of(plain, root), path=file, part=None)
        endings = (name.words[start:] for start in range(len(name.words)))
        structure = next((words for words in endings if structure_key(" ".join(words)) in keys), None)
        if structure is None:
            masks[name] = Case(case_name([plain]).removesuffix(".seg"), (file,), file)
            continue
        case_words = name.words[: -len(structure)]
        if case_words not in by_structure:
            by_structure[case_words] = Case(case_name([plain], structure), (file,))
            without_structure = replace(name, folders=(), file=case_words, words=case_words, is_label=True)
            masks[without_structure] = by_structure[case_words]
        first = by_structure[case_words].structures.setdefault("_".join(structure), file)
        if first != file:
            raise SegpilotError(f"{first} and {file} are named like one structure of one case. Keep one.")

    unlisted = []
    for name, case in list(masks.items()):
        if case.label and any(name.words[:length] in by_structure for length in range(len(name.words))):
            unlisted.append(masks.pop(name).label_files[0])
    return masks, unlisted


def take_out_scans(masks: dict[Name, Case]) -> list[Path]:
    """Scans may lie beside the true masks, as case7.nii.gz beside case7_seg.nii.gz. They become the cases' images."""
    for name, case in masks.items():
        masks[name] = replace(case, images=())
    labels = [name for name in masks if name.looks_like_mask]
    others = [name for name in masks if not name.looks_like_mask]
    scans = []
    for group in pair(others, labels):
        images = [masks.pop(name).label_files[0] for name in group.images.values()]
        for name in group.labels.values():
            masks[name] = replace(masks[name], images=(images[0],))
        scans += images
    return scans
