"""segpilot download"""

import tarfile
import tempfile
from argparse import Namespace
from pathlib import Path

from monai.apps import DecathlonDataset, download_url, extractall

from segpilot.cli.terminal import Terminal
from segpilot.errors import ConfigError, SegpilotError


def run(arguments: Namespace, terminal: Terminal) -> int:
    task = _task(arguments.task)
    target, url = arguments.out / task, DecathlonDataset.resource[task]
    if target.exists():
        raise ConfigError(f"{target} exists. Delete it to download it again.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=arguments.out) as scratch:
        archive = Path(scratch, f"{task}.tar")
        try:
            download_url(url, archive, DecathlonDataset.md5[task], "md5")
            extractall(archive, scratch)  # refuses links, and paths that lead outside
        except (OSError, RuntimeError, ValueError, tarfile.TarError) as error:
            raise SegpilotError(f"Could not fetch {url}: {error}\nNothing was kept. Try again.") from error
        Path(scratch, task).rename(target)
    terminal.say(f"{target} is from the Medical Segmentation Decathlon (Antonelli et al. 2022), under CC BY-SA 4.0.")
    return 0


def _task(given: str) -> str:
    for task in DecathlonDataset.resource:
        number, name = task.lower().split("_")
        if given.lower() in (task.lower(), number, name, number[4:], number[4:].lstrip("0")):
            return task
    raise ConfigError(f"There is no task {given}. They are: {', '.join(DecathlonDataset.resource)}.")
