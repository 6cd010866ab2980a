"""Fetch a task of the Medical Segmentation Decathlon."""

import tarfile
import tempfile
from pathlib import Path

from monai.apps import DecathlonDataset, download_url, extractall

from segpilot.errors import ConfigError, SegpilotError
from segpilot.guard import Guard


def download(task: str, out: str | Path = "data") -> Path:
    """Download a task, given as 'hippocampus', '4' or 'Task04_Hippocampus', and return its folder in `out`."""
    name = _full_name(task)
    url = DecathlonDataset.resource[name]
    target = Path(out, name)
    Guard.check_folder(out, "--out")
    if target.exists():
        raise ConfigError(f"{target} exists. Delete it to download it again.")

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        archive = Path(scratch, f"{name}.tar")
        try:
            download_url(url, archive, DecathlonDataset.md5[name], "md5")
            extractall(archive, scratch)  # refuses links, and paths that lead outside
        except (OSError, RuntimeError, ValueError, tarfile.TarError) as error:
            raise SegpilotError(f"Could not fetch {url}: {error}\nNothing was kept. Try again.") from error
        Path(scratch, name).rename(target)
    return target


def _full_name(task: str) -> str:
    for name in DecathlonDataset.resource:
        prefix, organ = name.lower().split("_")
        number = prefix.removeprefix("task")
        if str(task).lower() in (name.lower(), prefix, organ, number, number.lstrip("0")):
            return name
    raise ConfigError(f"There is no task {task}. They are: {', '.join(DecathlonDataset.resource)}.")
