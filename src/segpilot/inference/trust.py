"""A checkpoint can name code to import. That code runs only if the user says that they trust the checkpoint."""

from pathlib import Path
from typing import Any

import monai.transforms

from segpilot import components
from segpilot.errors import ConfigError
from segpilot.text import listed

# MONAI's other transforms can write files, or import what their arguments name.
_HARMLESS_MODULES = ("monai.transforms.intensity", "monai.transforms.post")


def refuse_imports(checkpoint: Path, settings: dict[str, Any]) -> None:
    """Raise if predicting would import the user's code. It never imports a loss, a callback or an augmentation."""
    network = settings["model"]["name"]
    steps = [step["name"] for key in ("before", "extra") for step in settings["preprocess"].get(key, [])]
    imported = [network] if components.is_import_path(network) else []
    imported += [name for name in steps if not _is_harmless_transform(name)]
    if settings.get("predictor"):
        imported.append(settings["predictor"]["name"])
    if imported:
        raise ConfigError(
            f"{checkpoint} would run {listed(imported)}. If you trust it, add --trust-imports, or in Python "
            "trust_imports=True."
        )


def _is_harmless_transform(name: str) -> bool:
    if components.is_import_path(name):
        return False
    transform = components.find("preprocess.extra", name, monai.transforms)
    return transform.__module__.startswith(_HARMLESS_MODULES)
