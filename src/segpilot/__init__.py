"""3D medical segmentation on MONAI from one YAML file, with a preflight for your data.

Example:
    run = segpilot.train("configs/mine.yaml", ["train.steps=200"])
    segpilot.Predictor.load(run.folder).predict("scan.nii.gz").save("mask.nii.gz")
    segpilot.evaluate("masks", "labels", run=run.folder).mean_dice
"""

import importlib
from typing import TYPE_CHECKING, Any

from segpilot.errors import SegpilotError

if TYPE_CHECKING:
    from segpilot.commands.audit.api import audit
    from segpilot.commands.compare.api import compare
    from segpilot.commands.cross_validate.api import cross_validate
    from segpilot.commands.evaluate.api import evaluate
    from segpilot.commands.export.api import export_model
    from segpilot.commands.init.api import plan
    from segpilot.commands.predict.api import predict
    from segpilot.commands.reports.pictures import draw_slices
    from segpilot.commands.train.api import train
    from segpilot.core.callbacks import Callback
    from segpilot.core.predictor import Predictor
    from segpilot.core.trainer import Trainer

# Each name is imported when it is first used, since torch takes seconds to load.
_MODULE_OF = {
    "Callback": "segpilot.core.callbacks",
    "Predictor": "segpilot.core.predictor",
    "Trainer": "segpilot.core.trainer",
    "audit": "segpilot.commands.audit.api",
    "compare": "segpilot.commands.compare.api",
    "cross_validate": "segpilot.commands.cross_validate.api",
    "draw_slices": "segpilot.commands.reports.pictures",
    "evaluate": "segpilot.commands.evaluate.api",
    "export_model": "segpilot.commands.export.api",
    "plan": "segpilot.commands.init.api",
    "predict": "segpilot.commands.predict.api",
    "train": "segpilot.commands.train.api",
}

__all__ = [
    "Callback",
    "Predictor",
    "SegpilotError",
    "Trainer",
    "audit",
    "compare",
    "cross_validate",
    "draw_slices",
    "evaluate",
    "export_model",
    "plan",
    "predict",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in ("config", "preflight", "transforms"):  # the public packages
        return importlib.import_module(f"segpilot.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'segpilot' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
