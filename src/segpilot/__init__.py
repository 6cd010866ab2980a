"""3D medical segmentation on MONAI from one YAML file, with a preflight for your data.

Example:
    run = segpilot.train("configs/mine.yaml", ["train.steps=200"])
    segpilot.Predictor.load(run.folder).predict("scan.nii.gz").save("mask.nii.gz")
    segpilot.evaluate("masks", "labels", run=run.folder).mean_dice
"""

import importlib
from typing import Any

from segpilot.errors import SegpilotError

# Each name is imported when it is first used, since torch takes seconds to load.
_MODULE_OF = {
    "Callback": "segpilot.training.callbacks",
    "Predictor": "segpilot.inference.predictor",
    "audit": "segpilot.api.audit",
    "compare": "segpilot.api.compare",
    "cross_validate": "segpilot.api.cross_validate",
    "evaluate": "segpilot.api.evaluate",
    "export_model": "segpilot.api.export",
    "plan": "segpilot.api.plan",
    "predict": "segpilot.api.predict",
    "train": "segpilot.api.train",
}

__all__ = ["SegpilotError"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'segpilot' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
