"""segpilot demo"""

import shlex
from argparse import Namespace

from segpilot.api.demo import write_demo
from segpilot.cli import dispatch
from segpilot.cli.parser import build_parser
from segpilot.cli.terminal import Terminal


def run(arguments: Namespace, terminal: Terminal) -> int:
    demo = write_demo(arguments.out)
    terminal.say(
        f"{demo.data} holds synthetic CT scans. They show how segpilot works, and nothing about real accuracy."
    )

    settings = []
    for setting in arguments.set:
        settings += ["--set", setting]
    masks = arguments.out / "masks"
    held_out = sorted(demo.data.glob("imagesTr/*"))[-4:]
    commands = [
        ["preflight", demo.data, "--html", arguments.out / "preflight.html"],
        ["train", "--config", demo.config, "--resume", *settings],
        ["predict", "--run", demo.run, "--out", masks, "--overwrite", *held_out],
        ["evaluate", "--run", demo.run, "--pred", masks, "--truth", demo.data / "labelsTr"],
    ]
    for command in commands:
        words = [str(word) for word in command]
        terminal.say(f"\n$ segpilot {shlex.join(words)}")
        status = dispatch(build_parser().parse_args(words), terminal)
        if status != 0:
            return status
    terminal.say(f"\nOpen {demo.run / 'report.html'}. For your own scans: segpilot init DIR --out configs/mine.yaml")
    return 0
