"""Checkpoint files: ours written whole or not at all, and anybody's read without running their code."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segpilot.errors import ConfigError, SegpilotError
from segpilot.files import atomic

FORMAT = 1
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "network", "network_weights")
_PREFIXES = ("module.", "_orig_mod.")
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [  # tutorials save their best score as one
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int64")),
]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: dict[str, Any]

    @property
    def is_ours(self) -> bool:
        return {"format", "config", "step", "state_dict"} <= self.content.keys()

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The state dict, out of its wrapper and without the prefixes of DDP and torch.compile."""
        found = self.content
        while wrapper := next((name for name in _WRAPPERS if isinstance(found.get(name), dict)), None):
            found = found[wrapper]
        weights = {str(name): value for name, value in found.items() if isinstance(value, torch.Tensor)}
        if not weights:
            raise SegpilotError(f"{self.path} holds no weights, on top or under {', '.join(_WRAPPERS)}.")
        while prefix := next((p for p in _PREFIXES if all(name.startswith(p) for name in weights)), None):
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
        return weights


def read_checkpoint(run: str | Path) -> Checkpoint:
    """`run` is a checkpoint, or a run's folder, which stands for its last.pt."""
    path = Path(run) / "last.pt" if Path(run).is_dir() else Path(run)
    if not path.is_file():
        folds = sorted(Path(run).glob("fold_*/last.pt"))
        hint = f" Name each fold, as in {folds[0].parent}." if folds else ""
        raise ConfigError(f"{path}: there is no such checkpoint.{hint}")
    try:
        with torch.serialization.safe_globals(_NUMPY_NUMBERS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SegpilotError(
            f"{path} is no checkpoint, or holds Python objects that could run code when loaded. If you trust it, "
            "load it yourself and keep the weights alone: torch.save(network.state_dict(), 'weights.pt')"
        ) from error
    except Exception as error:  # torch has no one error for a damaged file
        raise SegpilotError(f"{path} is damaged or no checkpoint ({error!r:.150}). Restore it from a copy.") from error
    if not isinstance(content, dict):
        raise SegpilotError(f"{path} holds a {type(content).__name__}, where a state dict is expected.")
    checkpoint = Checkpoint(path, content)
    if checkpoint.is_ours and content["format"] != FORMAT:
        raise SegpilotError(f"{path} has format {content['format']}, from a newer segpilot. Update segpilot.")
    return checkpoint


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        try:
            torch.save({"format": FORMAT, **content}, file)
        except RuntimeError as error:  # torch's writer hides a full disk behind an error of its own
            raise error.__context__ or error from None
        file.flush()
        os.fsync(file.fileno())
