"""What file and folder names say: image or label, which part of the data set, and which case."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from segpilot.datasets.cases import PART_WORDS, Part
from segpilot.formats.readers import stem

_IMAGE = "images?|imaging|imgs?|volumes?|vols?|scans?|raw|dicom|predictions?|preds?"
_LABEL = "labels?|labelmaps?|lbls?|masks?|segs?|segmentations?|gt|groundtruth|ground|truth|annotations?"
_ROLE = re.compile(rf"(?:({_LABEL})|{_IMAGE})(tr|ts|va|val)?(\d*)")
_PART_FOLDER = re.compile(rf"({'|'.join(PART_WORDS)})(data|set|dataset|cases|split)?")
_GLUED_LABEL = re.compile(r"(.*\d)(seg|mask|label|gt)")
_MODALITY = re.compile(r"ct|cbct|mri?|pet?|suv|us|t1\w?\w?|t2\w?|flair|adc|dwi")


def folded(text: str) -> str:
    """Equal for names that differ only in letter case, or in how accents, widths and spaces are encoded."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def words_of(text: str) -> list[str]:
    return [word for word in re.split(r"[\s_.\-]+", folded(text)) if word]


@dataclass(frozen=True)
class Name:
    """A path, less the words that tell its role. 'labelsTr/case_7_seg.nii' leaves ('case', '7')."""

    path: Path
    folder: tuple[str, ...]
    words: tuple[str, ...]  # of the folders and the file
    is_label: bool
    part: Part | None

    @classmethod
    def of(cls, path: Path, root: Path) -> "Name":
        levels: list[list[str]] = []
        is_label, part = False, None
        pieces = [*path.relative_to(root).parts[:-1], stem(path)]
        for level, piece in enumerate(pieces, 1):
            words, roles = [], []
            for word in words_of(piece):
                if role := _ROLE.fullmatch(word):
                    roles.append(bool(role[1]))
                    part = PART_WORDS.get(role[2], part)
                    words += [role[3]] if role[3] else []
                elif glued := _GLUED_LABEL.fullmatch(word):
                    roles.append(True)
                    words.append(glued[1])
                else:
                    words.append(word)
            if level < len(pieces) and (folder_part := _PART_FOLDER.fullmatch("".join(words))):
                part, words = PART_WORDS[folder_part[1]], []
            # A mask often keeps its image's name, so a folder of labels outranks "img" in the name.
            is_label = any(roles) or (is_label and not (roles and level < len(pieces)))
            levels.append(words)
        folder = tuple(word for words in levels[:-1] for word in words)
        repeats_folder = folder and tuple(levels[-1][: len(folder)]) == folder
        return cls(path, folder, (*(() if repeats_folder else folder), *levels[-1]), is_label, part)


def case_name(images: Sequence[Path], suffix: Sequence[str] = ()) -> str:
    """What the images' names share, less the channel's `suffix`; the folder's name if they only say 'ct'."""
    stems = [stem(image) for image in images]
    name = os.path.commonprefix(stems)
    if len(set(stems)) > 1:
        name = re.sub(r"[\s_.\-]*[^\s_.\-]*$", "", name)
    elif suffix:
        tail = r"[\s_.\-]+".join(map(re.escape, suffix))
        name = re.sub(rf"(^|[\s_.\-]+){tail}$", "", name, flags=re.IGNORECASE)
    for candidate in (name, *reversed(images[0].absolute().parent.parts[1:])):
        if not all(_is_generic(word) for word in words_of(candidate)):
            return candidate
    return stems[0]


def _is_generic(word: str) -> bool:
    role = _ROLE.fullmatch(word)
    return bool(_MODALITY.fullmatch(word) or (role and not role[3]))


def joined(text: str) -> str:
    return "_".join(words_of(text))


def in_channel_order(channels: Sequence[str], modality: Sequence[str]) -> list[str]:
    """A channel that data.modality names takes its place there. The others fill the gaps in alphabetical order."""
    named = [joined(name) for name in modality]
    places = [name if name in channels and named.count(name) == 1 else None for name in named]
    others = iter(sorted(set(channels) - set(places)))
    ordered = [name for place in places if (name := place or next(others, None)) is not None]
    return ordered if all(places) else [*ordered, *others]


def channel_names(images: Sequence[Path]) -> tuple[str, ...]:
    """The words that tell one case's files apart, such as ('t1', 'flair')."""
    words = [[*words_of(image.parent.name), *words_of(stem(image))] for image in images]
    shared = set(words[0]).intersection(*words)
    return tuple("_".join(dict.fromkeys(word for word in own if word not in shared)) for own in words)


def on_disk(root: Path, written: str) -> Path:
    """The file that a list means, even if that was typed on a system that ignores letter case."""
    path = root / written.strip().replace("\\", "/")
    if os.path.exists(path):
        return path
    found = Path(path.anchor)
    for piece in path.parts[bool(path.anchor) :]:
        if not os.path.exists(found / piece):
            alike = (
                _listing(found.absolute(), found.stat().st_mtime_ns).get(folded(piece), []) if found.is_dir() else []
            )
            if len(alike) != 1:
                return path
            piece = alike[0]
        found /= piece
    return found


@lru_cache(maxsize=64)
def _listing(folder: Path, version: int) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for entry in os.listdir(folder):
        entries.setdefault(folded(entry), []).append(entry)
    return entries
