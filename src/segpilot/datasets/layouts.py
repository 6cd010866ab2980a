"""Recognises how a data set is laid out, and lists its cases."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segpilot.config import Config
from segpilot.datasets.cases import MAX_CASES, Dataset, with_unique_names
from segpilot.datasets.datalists import is_datalist, read_datalist, read_folds
from segpilot.datasets.folders import read_folders
from segpilot.datasets.names import channel_names, folded, on_disk
from segpilot.datasets.patterns import read_patterns
from segpilot.datasets.stored import StoredLayout
from segpilot.errors import ConfigError, DataError, SegpilotError
from segpilot.formats.readers import READERS, find_volumes
from segpilot.text import did_you_mean, listed

BTCV_NAMES = (
    "background, spleen, right kidney, left kidney, gallbladder, esophagus, liver, stomach, aorta, "
    "inferior vena cava, portal and splenic veins, pancreas, right adrenal gland, left adrenal gland"
)
BTCV_VALIDATION = [f"img{number:04}" for number in range(35, 41)]
_GET_BTCV = (
    "BTCV needs a free registration: download Abdomen/RawData.zip from "
    "https://www.synapse.org/Synapse:syn3193805 and unpack it here, so that {root}/RawData/Training exists. "
)
_TRY_THE_DEMO = "For your own scans, set data.root. To try segpilot without data, run: segpilot demo"


def _patterns(root: Path, config: Config) -> Dataset | None:
    data = config.data
    return read_patterns(root, data.images, data.labels) if data.images and data.labels else None


def _datalist(root: Path, config: Config) -> Dataset | None:
    path = on_disk(root, config.data.datalist or "dataset.json")
    if not config.data.datalist and not path.exists():
        visible = sorted(file for file in root.iterdir() if not file.name.startswith((".", "~$")))
        found = [file for file in visible if is_datalist(file, config.data.modality)]
        if len(found) > 1:
            names = listed(file.name for file in found)
            raise ConfigError(f"data.datalist: {root} holds {names}. Say which one to use.")
        if not found:
            return None
        path = found[0]
    dataset = read_datalist(path, root, config.data.modality)
    if not dataset.cases:  # nnU-Net's describes the folders and lists nothing
        folders = _folders(root, config)
        dataset = replace(dataset, cases=folders.cases, unpaired=folders.unpaired, channels=folders.channels)
    return dataset


def _btcv_archive(root: Path, config: Config) -> Dataset | None:
    for base in (root, root / "RawData", root / "Abdomen/RawData"):
        if any(base.glob("Training/img/img0*")) and any(base.glob("Training/label/label0*")):
            dataset = _folders(base, config)
            cases = [replace(c, part="validation") if c.name in BTCV_VALIDATION else c for c in dataset.cases]
            names = dict(enumerate(BTCV_NAMES.split(", ")))
            return replace(dataset, cases=cases, value_names=names, modality=["CT"])
    return None


def _folders(root: Path, config: Config) -> Dataset:
    return read_folders(root, config.data.modality, config.labels.structures)


def _unread_lists(root: Path) -> list[Path]:
    """Tables that name scans but weren't recognised. They may hold the split that the user means."""
    tables = [file for file in sorted(root.iterdir()) if file.suffix.lower() in (".csv", ".tsv") and file.is_file()]
    return [file for file in tables if not file.name.startswith(".") and _names_scans(file)]


def _names_scans(table: Path) -> bool:
    with table.open("rb") as file:
        start = file.read(2**14).lower()
    return any(ending.encode() in start for ending in READERS)


LAYOUTS: list[Callable[[Path, Config], Dataset | None]] = [_patterns, _datalist, _btcv_archive, _folders]


def read_dataset(config: Config, stored: StoredLayout | None = None) -> Dataset:
    """The first layout that fits. Raises DataError if there is no labelled case to be found."""
    root = Path(config.data.root)
    if not root.is_dir() or not any(root.iterdir()):
        advice = _GET_BTCV.format(root=root) if root.name.lower() == "btcv" else ""
        raise DataError("file-missing", root, f"data.root is not a folder with data. {advice}{_TRY_THE_DEMO}")
    dataset = next(found for layout in LAYOUTS if (found := layout(root, config)))
    if len(dataset.cases) > MAX_CASES:
        raise DataError("file-unreadable", root, f"it has more than the limit of {MAX_CASES:,} cases")
    cases = with_unique_names(dataset.cases)
    known = {folded(case.name) for case in cases} | {"all"}
    named = {"data.exclude": config.data.exclude}
    named |= {f"labels.{key}": getattr(config.labels, key) for key in ("use_image_header", "resample")}
    for key, names in named.items():
        for name in (name for name in names if folded(name) not in known):
            raise ConfigError(f"{key}: {root} has no case {name}.{did_you_mean(name, (c.name for c in cases))}")
    dataset.cases = [case for case in cases if not case.is_among(config.data.exclude)]
    if all(case.part == "test" for case in dataset.cases):
        seen = f" These have no partner: {listed(dataset.unpaired, 4)}." if dataset.unpaired else ""
        raise DataError(
            "file-missing",
            root,
            f"found no image with a label.{seen} Put them into images/ and labels/ under the same names, or "
            "describe the layout with data.images and data.labels, such as '{case}/ct.nii.gz'.",
        )
    if stored:
        dataset.cases = stored.cases_among(dataset.cases)
        dataset.split_is_stored = True
    spellings = {channel_names(case.images) for case in dataset.cases if len(case.images) > 1}
    if not dataset.channels and len(spellings) == 1:
        dataset.channels = list(*spellings)
    if not dataset.datalist and not config.data.images:
        dataset.unpaired += _unread_lists(root)
    for folder in (root, root.resolve().parent.parent / "nnUNet_preprocessed" / root.resolve().name):
        if not dataset.folds and (folder / "splits_final.json").is_file():
            dataset.folds = read_folds(folder / "splits_final.json")
    return dataset


def dataset_files(config: Config) -> list[Path]:
    """Every file of the data set, used or not, so that no output replaces one. Never raises."""
    root = Path(config.data.root)
    files = [on_disk(root, config.data.datalist or "dataset.json"), root / "splits_final.json"]
    with suppress(OSError):
        files += [file for file in root.iterdir() if is_datalist(file, config.data.modality)]
        files += find_volumes(root)
    with suppress(SegpilotError, OSError):
        for case in read_dataset(config).cases:
            files += case.files
    return [file for file in dict.fromkeys(files) if file.exists()]
