"""Pairs a folder of predictions with a folder of true masks, and accounts for every file in them."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from segpilot.config import Config
from segpilot.datasets.cases import Case, with_unique_names
from segpilot.datasets.folders import pair
from segpilot.datasets.names import Name, case_name, words_of
from segpilot.errors import ConfigError, SegpilotError
from segpilot.evaluation.pairs import Pair
from segpilot.formats.itk import companions
from segpilot.formats.readers import find_volumes
from segpilot.text import listed

Words = tuple[str, ...]


_DOCUMENTS = {".csv", ".ctbl", ".html", ".json", ".log", ".md", ".pdf", ".tsv", ".txt", ".xlsx", ".yaml", ".yml"}


@dataclass
class Pairing:
    """The pairs, and the files of both folders that are in none."""

    pairs: list[Pair]
    unpredicted: list[Case]  # true masks without a prediction
    spare: list[Path]  # predictions without a true mask
    scans: list[Path] = field(default_factory=list)  # that lie beside the true masks
    unlisted: list[Path] = field(default_factory=list)  # masks of structures that aren't asked for
    unreadable: list[Path] = field(default_factory=list)  # neither a volume nor a document

    @property
    def volumes(self) -> list[Path]:
        cases = [pair.prediction for pair in self.pairs] + [pair.truth for pair in self.pairs] + self.unpredicted
        in_cases = [file for case in cases for file in case.files]
        return [*in_cases, *self.spare, *self.scans, *self.unlisted]

    @property
    def files(self) -> list[Path]:
        """The volumes, with the files that hold their voxels."""
        return [file for volume in self.volumes for file in companions(volume)]


@dataclass
class _Folder:
    masks: dict[Name, Case] = field(default_factory=dict)
    unlisted: list[Path] = field(default_factory=list)


def pair_folders(predictions: Path, truths: Path, config: Config) -> Pairing:
    """Find each true mask's prediction."""
    pairing = _pair_by_name(predictions, truths, config)
    known = {*pairing.files}
    for folder in dict.fromkeys([predictions, truths]):
        pairing.unreadable += [file for file in _possible_masks(folder) if file not in known]
    return pairing


def _pair_by_name(predictions: Path, truths: Path, config: Config) -> Pairing:
    """Names are compared without the words that only tell a role, such as `_seg` or `pred_`."""
    predicted = _read_folder(predictions, config)
    true = _read_folder(truths, config)
    scans = _take_out_scans(true.masks)

    groups, alone = pair(list(predicted.masks), list(true.masks))
    predicted_cases = with_unique_names([predicted.masks[_only(group.images)] for group in groups])
    true_cases = [true.masks[_only(group.labels)] for group in groups]
    spare = [predicted.masks[name] for name in alone if name not in true.masks]
    return Pairing(
        pairs=[Pair(prediction, truth) for prediction, truth in zip(predicted_cases, true_cases, strict=True)],
        unpredicted=[true.masks[name] for name in alone if name in true.masks],
        spare=[file for case in spare for file in case.label_files],
        scans=scans,
        unlisted=predicted.unlisted + true.unlisted,
    )


def _only(names: dict[Words, Name]) -> Name:
    first, *others = names.values()
    if others:
        raise SegpilotError(
            f"{listed((name.path for name in names.values()), 3)} are named like one case. Keep one, or if each is "
            "a structure, list them in labels.structures."
        )
    return first


def _read_folder(root: Path, config: Config) -> _Folder:
    """Each mask as a case. The files that are named after `labels.structures` make one case together."""
    files = [file for file in find_volumes(root) if file != root and file.parent != root / "probabilities"]
    if not files:
        raise ConfigError(f"{root} is not a folder with masks in it.")
    folder = _Folder()
    by_structure: dict[Words, Case] = {}
    for file in sorted(files):
        name = replace(Name.of(file, root), part=None)
        structure = _structure_in(name, config)
        if structure is None:
            folder.masks[name] = Case(case_name([file]), (file,), file)
            continue
        case_words = name.words[: -len(structure)]
        if case_words not in by_structure:
            by_structure[case_words] = Case(case_name([file], structure), (file,))
            folder.masks[replace(name, words=case_words, is_label=True)] = by_structure[case_words]
        structures = by_structure[case_words].structures
        first = structures.setdefault("_".join(structure), file)
        if first != file:
            raise SegpilotError(f"{first} and {file} are named like one structure of one case. Keep one.")

    for name, case in list(folder.masks.items()):
        beginnings = [name.words[:length] for length in range(len(name.words))]
        if case.label and any(words in by_structure for words in beginnings):
            del folder.masks[name]
            folder.unlisted.append(case.label)
    return folder


def _structure_in(name: Name, config: Config) -> Words | None:
    """The longest entry of `labels.structures` that the name ends with."""
    structures = [tuple(words_of(structure)) for structure in config.labels.structures or ()]
    endings = [words for words in structures if name.words[-len(words) :] == words]
    return max(endings, key=len, default=None)


def _take_out_scans(masks: dict[Name, Case]) -> list[Path]:
    """Scans may lie beside the true masks, as case7.nii.gz beside case7_seg.nii.gz. They become the cases' images."""
    for name, case in masks.items():
        masks[name] = replace(case, images=())
    labels = [name for name in masks if name.is_label]
    others = [name for name in masks if not name.is_label]
    groups, _ = pair(others, labels)
    scans = []
    for group in groups:
        images = [masks.pop(name).label_files[0] for name in group.images.values()]
        for name in group.labels.values():
            masks[name] = replace(masks[name], images=(images[0],))
        scans += images
    return scans


def _possible_masks(root: Path) -> list[Path]:
    """Every file below `root`, except hidden ones, documents, and the probabilities that `predict` writes."""
    files = []
    for file in sorted(root.rglob("*")):
        parts = file.relative_to(root).parts
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
        if not (is_hidden or file.is_dir() or parts[0] == "probabilities" or file.suffix.lower() in _DOCUMENTS):
            files.append(file)
    return files
