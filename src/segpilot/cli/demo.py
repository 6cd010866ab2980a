"""segpilot demo"""

import shlex
from argparse import Namespace
from importlib.resources import files

from segpilot.cli import dispatch
from segpilot.cli.parser import build_parser
from segpilot.cli.terminal import Terminal
from segpilot.config.yaml_text import inline
from segpilot.datasets.synthetic import write_dataset
from segpilot.errors import ConfigError
from segpilot.files import write_text


def run(arguments: Namespace, terminal: Terminal) -> int:
    out = arguments.out
    config, data, run_dir, masks = (out / name for name in ("demo.yaml", "data", "run", "masks"))
    if not config.exists():
        if out.exists() and any(out.iterdir()):
            raise ConfigError(f"--out: {out} holds other files. Choose an empty or a new folder.")
        recipe = files("segpilot.cli").joinpath("demo.yaml").read_text(encoding="utf-8")
        write_text(config, recipe.replace("OUT/data", inline(str(data))).replace("OUT/run", inline(str(run_dir))))
    if not (data / "dataset.json").exists():
        write_dataset(data)
    terminal.say(f"{data} holds synthetic CT scans. They show how segpilot works, and nothing about real accuracy.")
    settings = [word for setting in arguments.set for word in ("--set", setting)]
    for command in (
        ["preflight", data, "--html", out / "preflight.html"],
        ["train", "--config", config, "--resume", *settings],
        ["predict", "--run", run_dir, "--out", masks, "--overwrite", *sorted(data.glob("imagesTr/*"))[-4:]],
        ["evaluate", "--run", run_dir, "--pred", masks, "--truth", data / "labelsTr"],
    ):
        words = [str(word) for word in command]
        terminal.say(f"\n$ segpilot {shlex.join(words)}")
        if status := dispatch(build_parser().parse_args(words), terminal):
            return status
    terminal.say(f"\nOpen {run_dir / 'report.html'}. For your own scans: segpilot init DIR --out configs/mine.yaml")
    return 0
