"""segpilot predict"""

from argparse import Namespace

from segpilot.cli.terminal import Terminal
from segpilot.config import load_config
from segpilot.errors import SegpilotError
from segpilot.inference.inputs import find_inputs
from segpilot.inference.models import check_ensemble, load_model
from segpilot.inference.predict import predict
from segpilot.text import counted, listed


def run(arguments: Namespace, terminal: Terminal) -> int:
    config = load_config(arguments.config, arguments.set) if arguments.config else None
    models = [load_model(run, config, arguments.set, arguments.trust_imports) for run in arguments.run]
    check_ensemble(models, arguments.run)
    cases = find_inputs(arguments.inputs, models[0], arguments.out)
    terminal.say(
        f"Predicting {counted(len(cases), 'scan')} with {counted(len(models), 'model')} on {models[0].runtime}."
    )
    options = {"overwrite": arguments.overwrite, "probabilities": arguments.probabilities}
    failed = predict(models, cases, arguments.out, terminal.progress, **options)
    terminal.say(f"Wrote {counted(len(cases) - len(failed), 'mask')} to {arguments.out}.")
    if failed:
        raise SegpilotError(f"No mask for {listed(failed, 20)}.")
    return 0
