"""segpilot download"""

from argparse import Namespace

from segpilot.api.download import download
from segpilot.cli.terminal import Terminal


def run(arguments: Namespace, terminal: Terminal) -> int:
    folder = download(arguments.task, arguments.out)
    terminal.say(f"{folder} is from the Medical Segmentation Decathlon (Antonelli et al. 2022), under CC BY-SA 4.0.")
    return 0
