"""segpilot export"""

from argparse import Namespace

from segpilot.api.export import export_model
from segpilot.cli.terminal import Terminal
from segpilot.text import listed


def run(arguments: Namespace, terminal: Terminal) -> int:
    exported = export_model(
        arguments.run,
        arguments.out,
        arguments.set,
        format=arguments.format,
        config=arguments.config,
        trust_imports=arguments.trust_imports,
    )
    terminal.say(f"Wrote {listed(exported.files)}.")
    if exported.difference is not None:
        terminal.say(f"Its logits are within {exported.difference:.1e} of PyTorch's.")
    return 0
