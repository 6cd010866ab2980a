"""One ONNX file, checked against PyTorch, with a description of what goes in and comes out."""

import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segpilot.errors import ConfigError, SegpilotError, missing_extra
from segpilot.files import atomic, write_json
from segpilot.inference.models import Model

TOLERANCE = 1e-3  # of the largest logit


def export_onnx(model: Model, path: Path) -> float:
    """Write `path` and its description, `path`.json. Returns the largest difference from PyTorch's logits."""
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise ConfigError(missing_extra("export", "Export"))
    import onnxruntime

    network = model.network.cpu()
    shape = (1, len(model.config.data.modality), *model.config.patch_size)
    traced, other = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with atomic(path) as partial, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        names: dict[str, Any] = {"input_names": ["image"], "output_names": ["logits"]}
        try:
            torch.onnx.export(network, (traced,), partial, dynamo=True, external_data=False, verbose=False, **names)
        except torch.onnx.OnnxExporterError as error:
            raise SegpilotError(f"torch can't export this network: {error.__cause__ or error!s:.400}") from error
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        expected = network(other).numpy()
        difference = float(np.abs(session.run(None, {"image": other.numpy()})[0] - expected).max())
        if not difference <= TOLERANCE * max(1.0, np.abs(expected).max()):
            raise SegpilotError(f"The export's logits differ from PyTorch's by {difference:.3g}, so it was not kept.")
    write_json(path.with_name(f"{path.name}.json"), _description(model, shape))
    return difference


def _description(model: Model, shape: tuple[int, ...]) -> dict[str, Any]:
    config = model.config
    return {
        "format": 1,
        "input": {"name": "image", "shape": shape, "type": "float32", "channels": config.data.modality},
        "output": {"name": "logits", "shape": (1, config.num_classes, *config.patch_size)},
        "classes": [{"id": n, "name": name, "value": model.source_values[n]} for n, name in enumerate(config.names)],
        "preprocess": config.plain()["preprocess"],
        "inference": config.plain()["inference"],
        "steps": [
            "Reorder the axes to `orientation`.",
            "Resample linearly to `spacing`, keeping the first voxel's centre: round((n - 1) * old / new + 1) voxels.",
            "If `crop_foreground`, crop to what is above the window's floor, or without one, above the lowest value.",
            "Scale each channel's `window` to 0..1 and clip. Without one, z-score the channel.",
            "Apply the transforms in `extra`.",
            "Pad with 0 on both sides up to the input's shape. Slide it with `overlap` and Gaussian weights.",
            "Resample the logits linearly to the scan's grid, and write the `value` of the highest class.",
        ],
    }
