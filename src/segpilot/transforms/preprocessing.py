"""The one chain from a case's files to what the network sees, for training, validation and prediction."""

from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Randomizable, Transform

from segpilot.config import Config
from segpilot.config.resolver import resolve
from segpilot.config.schema import Preprocess
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import open_label, read_image
from segpilot.errors import ConfigError
from segpilot.transforms.check_labels import CheckLabelsd
from segpilot.transforms.configured import build_transforms, run
from segpilot.transforms.interpolation import interpolate
from segpilot.volumes.grid import Resampling, foreground_box, peaks
from segpilot.volumes.labels import IGNORED, LabelMap

Data = dict[str, Any]


class ReadCase(Transform):
    """Read "case" through the preflight's reader. "scan" keeps the header, for the way back."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def __call__(self, data: Data) -> Data:
        case = data["case"]
        channels, scan = read_image(case, self.config)
        loaded = {**data, "image": channels, "scan": scan}
        if case.label_files:
            loaded["label"] = open_label(case, self.config.labels, scan.grid).read(scan.grid)
            loaded["label_meta_dict"] = {"filename_or_obj": case.label_files[0]}
        return loaded


class MapLabelsd(Transform):
    def __init__(self, label_map: LabelMap) -> None:
        self.label_map = label_map

    def __call__(self, data: Data) -> Data:
        return {**data, "label": self.label_map.apply(data["label"], data["case"].label_files[0])}


class Resampled(Transform):
    """Orientationd, Spacingd and CropForegroundd in one step, which never computes what is cropped away."""

    def __init__(self, settings: Preprocess) -> None:
        self.settings = settings

    def __call__(self, data: Data) -> Data:
        box = foreground_box([(peaks(channel), channel.min()) for channel in data["image"]], self.settings)
        resampling = Resampling.plan(data["scan"].grid, self.settings).cropped(box)
        affine = torch.as_tensor(resampling.target.affine)
        image = torch.stack([_resample_image(channel, resampling) for channel in data["image"]])
        resampled = {**data, "resampling": resampling, "image": MetaTensor(image, affine)}
        if "label" in data:
            label = data["label"].T  # files run fastest along their first axis
            for dim, index in enumerate(reversed(resampling.nearest())):
                label = label.take(index, axis=dim)
            label = torch.from_numpy(label).permute(*(2 - axis.source for axis in resampling.axes))
            resampled["label"] = MetaTensor(label.contiguous()[None], affine)
        return resampled


def _resample_image(channel: np.ndarray, resampling: Resampling) -> torch.Tensor:
    slices = channel.T
    by_dim = sorted(resampling.axes, key=lambda axis: -axis.source)
    planes = []
    for start in range(0, len(slices), 8):  # a few slices at a time stay in the processor's cache
        slab = torch.from_numpy(np.array(slices[start : start + 8], np.float32, order="C"))
        planes.append(interpolate(interpolate(slab, 1, by_dim[1].positions()), 2, by_dim[2].positions()))
    volume = interpolate(torch.cat(planes), 0, by_dim[0].positions())
    return volume.permute(*(2 - axis.source for axis in resampling.axes))


class Normalized(Transform):
    """Each channel's window to 0..1, or without a window, its z-score."""

    def __init__(self, settings: Preprocess) -> None:
        self.settings = settings

    def __call__(self, data: Data) -> Data:
        for index, channel in enumerate(data["image"].as_tensor()):
            if window := self.settings.window_of(index):
                channel.sub_(window[0]).div_(window[1] - window[0]).clamp_(0, 1)
            else:
                deviation, mean = torch.std_mean(channel, correction=0)
                channel.sub_(mean).div_(deviation if deviation > 0 else 1)
        return data


def preprocessing_chain(config: Config, with_label: bool) -> Compose:
    check = CheckLabelsd("label", **resolve(config).check_labels, ignore=IGNORED)
    extra = build_transforms("preprocess.extra", config.preprocess.extra, with_label)
    if any(isinstance(transform, Randomizable) for transform in extra):
        raise ConfigError("preprocess.extra: its result is cached, so random transforms belong in augment.")
    return Compose(
        [
            ReadCase(config),
            *([MapLabelsd(LabelMap.of(config)), check] if with_label else []),
            Resampled(config.preprocess),
            Normalized(config.preprocess),
            *extra,
            *([check] if with_label and extra else []),
        ]
    )


def preprocess(case: Case, config: Config) -> Data:
    """ "image", "scan" and "resampling", and "label" if the case has one. The arrays are plain tensors."""
    data = run(preprocessing_chain(config, bool(case.label_files)), {"case": case}, case.name)
    target = data["resampling"].target
    for key, channels, dtype in (("image", len(config.data.modality), torch.float32), ("label", 1, torch.int16)):
        if key in data:
            moved = not np.allclose(getattr(data[key], "affine", target.affine), target.affine)
            if moved or tuple(data[key].shape) != (channels, *target.shape):
                raise ConfigError(
                    f"preprocess.extra: it changed the grid or the channels of the {key}, so masks could not "
                    "be put back on the scan. Use preprocess.spacing and preprocess.orientation for that."
                )
            data[key] = torch.as_tensor(np.asarray(data[key])).to(dtype).contiguous()
    return data
