"""segpilot export"""

from argparse import Namespace

from segpilot.cli.terminal import Terminal
from segpilot.config import load_config
from segpilot.errors import ConfigError
from segpilot.export.onnx import export_onnx
from segpilot.inference.models import load_model


def run(arguments: Namespace, terminal: Terminal) -> int:
    if arguments.out.suffix.lower() != ".onnx":
        raise ConfigError(f"--out: {arguments.out} must end in .onnx")
    overrides = [*arguments.set, "device=cpu"]
    config = load_config(arguments.config, overrides) if arguments.config else None
    difference = export_onnx(load_model(arguments.run, config, overrides, arguments.trust_imports), arguments.out)
    terminal.say(
        f"Wrote {arguments.out} and {arguments.out}.json. Its logits are within {difference:.1e} of PyTorch's."
    )
    return 0
