"""The one chain from a case's files to what the network sees, for training, validation and prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Randomizable, Transform

from segpilot.config import Config
from segpilot.config.resolver import resolve
from segpilot.config.schema import Component, Preprocess
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import open_image, open_label, read_channels, reference_of
from segpilot.errors import ConfigError
from segpilot.formats.grid import Grid, Resampling, foreground_box, peaks
from segpilot.formats.label_map import IGNORED, LabelMap
from segpilot.formats.volume import Volume
from segpilot.runtime.interpolation import Neighbours
from segpilot.text import listed
from segpilot.transforms.check_labels import CheckLabelsd
from segpilot.transforms.configured import build_transforms, run
from segpilot.transforms.other_volumes import other_volumes

Data = dict[str, Any]
"""What MONAI's dictionary transforms pass along."""

_SLICES_AT_ONCE = 8  # this many slices fit into the processor's cache


@dataclass(frozen=True)
class Preprocessed:
    """A case as the network sees it, and the resampling that led there from the scan's grid."""

    image: torch.Tensor  # float32, (channel, x, y, z)
    label: torch.Tensor | None  # int16 classes, (1, x, y, z)
    resampling: Resampling
    others: dict[str, torch.Tensor] = field(default_factory=dict)  # volumes that the user's steps added, by key


def preprocess_case(case: Case, config: Config, volumes: list[Volume] | None = None) -> Preprocessed:
    """Take a case through the preprocessing chain.

    Args:
        case: Its label, if it has one, is preprocessed too.
        config: Gives `preprocess` and `labels`.
        volumes: The case's image, if it is open already or is an array.
    """
    with_label = bool(case.label_files)
    data = run(preprocessing_chain(config, with_label), {"case": case, "volumes": volumes}, case.name)
    resampling = data["resampling"]
    image = _plain_tensor("extra", data, "image", len(config.data.modality), resampling.target).float()
    label = None
    if with_label:
        label = _plain_tensor("extra", data, "label", 1, resampling.target).to(torch.int16)
    _check_own_steps(case, config.preprocess, image, label)
    return Preprocessed(image, label, resampling, other_volumes(data, resampling.target))


def preprocessing_chain(config: Config, with_label: bool) -> Compose:
    """The transforms from {"case": case} to a dictionary with its "image", and its "label" if asked for."""
    before = _own_steps("before", config.preprocess.before, with_label)
    extra = _own_steps("extra", config.preprocess.extra, with_label)
    check_labels = [CheckLabelsd("label", **resolve(config).check_labels, ignore=IGNORED)] if with_label else []

    transforms: list[Any] = [ReadCase(config)]
    if with_label:
        transforms += [MapLabelsd(LabelMap.of(config)), *check_labels]
    if before:
        transforms += [to_tensors, *before, *check_labels, ToArrays(len(config.data.modality))]
    transforms += [Resampled(config.preprocess), Normalized(config.preprocess)]
    if extra:
        transforms += [*extra, *check_labels]
    return Compose(transforms)


def _own_steps(key: str, entries: Sequence[Component], with_label: bool) -> list[Any]:
    steps = build_transforms(f"preprocess.{key}", entries, with_label)
    if any(isinstance(step, Randomizable) for step in steps):
        raise ConfigError(f"preprocess.{key}: its result is cached, so random transforms belong in augment.")
    return steps


def _check_own_steps(case: Case, settings: Preprocess, image: torch.Tensor, label: torch.Tensor | None) -> None:
    """Refuse a blank or non-finite image. That is the usual result of a user's step that expects other units."""
    keys = listed(f"preprocess.{key}" for key in ("before", "extra") if getattr(settings, key))
    if not keys:
        return
    lowest, highest = image.flatten(1).aminmax(dim=1)
    if not (highest - lowest).isfinite().all():
        raise ConfigError(f"{keys}: afterwards, {case.name} has values that are NaN or infinite.")
    if lowest.equal(highest) and label is not None and (label > 0).any():
        raise ConfigError(
            f"{keys}: afterwards, {case.name} is blank, so nothing can be learnt from it. Steps under "
            "preprocess.before get and give the scan's own units, such as Hounsfield units. Those under "
            "preprocess.extra get normalised values: from 0 to 1 with a window, and else z-scores."
        )


class ReadCase(Transform):
    """Read the "case" with the preflight's reader, into "image" and "label". "scan" keeps the image's header."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def __call__(self, data: Data) -> Data:
        data = dict(data)
        case = data["case"]
        volumes = data.get("volumes") or open_image(case, self.config)
        scan = reference_of(volumes)
        data["scan"] = scan
        data["image"] = read_channels(volumes, self.config)
        if case.label_files:
            data["label"] = open_label(case, self.config.labels, scan.grid).read(scan.grid)
            data["label_meta_dict"] = {"filename_or_obj": case.label_files[0]}
        return data


class MapLabelsd(Transform):
    """Turn the values in the label's file into classes."""

    def __init__(self, label_map: LabelMap) -> None:
        self.label_map = label_map

    def __call__(self, data: Data) -> Data:
        data = dict(data)
        data["label"] = self.label_map.apply(data["label"], data["case"].label_files[0])
        return data


def to_tensors(data: Data) -> Data:
    """Copy the arrays into what MONAI's transforms expect: (channel, x, y, z) with an affine."""
    affine = torch.tensor(data["scan"].grid.affine)
    tensors = {"image": np.stack(data["image"]).astype(np.float32, copy=False)}
    if "label" in data:
        tensors["label"] = data["label"][np.newaxis].copy()
    return data | {key: MetaTensor(torch.from_numpy(array), affine) for key, array in tensors.items()}


class ToArrays(Transform):
    """Undo `to_tensors`, since the steps that follow work on arrays."""

    def __init__(self, channels: int) -> None:
        self.channels = channels

    def __call__(self, data: Data) -> Data:
        data = dict(data)
        grid = data["scan"].grid
        data["image"] = list(_plain_tensor("before", data, "image", self.channels, grid).float().numpy())
        if "label" in data:
            data["label"] = _plain_tensor("before", data, "label", 1, grid)[0].to(torch.int16).numpy()
        return data


class Resampled(Transform):
    """MONAI's Orientationd, Spacingd and CropForegroundd in one step, which never computes what is cropped away."""

    def __init__(self, settings: Preprocess) -> None:
        self.settings = settings

    def __call__(self, data: Data) -> Data:
        data = dict(data)
        channels = data["image"]
        box = foreground_box([(peaks(channel), channel.min()) for channel in channels], self.settings)
        resampling = Resampling.plan(data["scan"].grid, self.settings).cropped(box)
        affine = torch.as_tensor(resampling.target.affine)

        data["resampling"] = resampling
        image = torch.stack([_resample_linearly(channel, resampling) for channel in channels])
        data["image"] = MetaTensor(image, affine)
        if "label" in data:
            label = _resample_to_nearest(data["label"], resampling)
            data["label"] = MetaTensor(label.unsqueeze(0), affine)
        for key, volume in other_volumes(data, resampling.source).items():
            resample = _resample_linearly if volume.is_floating_point() else _resample_to_nearest
            data[key] = MetaTensor(torch.stack([resample(channel, resampling) for channel in volume.numpy()]), affine)
        return data


class Normalized(Transform):
    """Scale each channel's window to 0..1 and clip it. A channel without a window is z-scored."""

    def __init__(self, settings: Preprocess) -> None:
        self.settings = settings

    def __call__(self, data: Data) -> Data:
        for index, channel in enumerate(data["image"].as_tensor()):
            window = self.settings.window_of(index)
            if window is not None:
                lowest, highest = window
                channel.sub_(lowest).div_(highest - lowest).clamp_(0, 1)
            else:
                deviation, mean = torch.std_mean(channel, correction=0)
                channel.sub_(mean)
                if deviation > 0:
                    channel.div_(deviation)
        return data


# Files run fastest along their first axis, so the two functions below work on the transposed array, (z, y, x).


def _resample_linearly(channel: np.ndarray, resampling: Resampling) -> torch.Tensor:
    in_file_order = sorted(resampling.axes, key=lambda axis: axis.source)
    along_x, along_y, along_z = (Neighbours.of(axis.positions(), channel.shape[axis.source]) for axis in in_file_order)
    slices = channel.T
    slabs = []
    for start in range(0, len(slices), _SLICES_AT_ONCE):
        slab = torch.from_numpy(np.array(slices[start : start + _SLICES_AT_ONCE], np.float32, order="C"))
        slab = along_y.interpolate(slab, dim=1)
        slabs.append(along_x.interpolate(slab, dim=2))
    volume = along_z.interpolate(torch.cat(slabs), dim=0)
    return _in_network_order(volume, resampling)


def _resample_to_nearest(label: np.ndarray, resampling: Resampling) -> torch.Tensor:
    along_x, along_y, along_z = resampling.nearest()
    volume = label.T.take(along_z, axis=0).take(along_y, axis=1).take(along_x, axis=2)
    return _in_network_order(torch.from_numpy(volume), resampling).contiguous()


def _in_network_order(transposed: torch.Tensor, resampling: Resampling) -> torch.Tensor:
    in_file_order = transposed.permute(2, 1, 0)
    return in_file_order.permute([axis.source for axis in resampling.axes])


def _plain_tensor(steps: str, data: Data, key: str, channels: int, grid: Grid) -> torch.Tensor:
    """The image or label without MONAI's metadata, if the user's own transforms have left it on the grid."""
    volume = data[key]
    affine = getattr(volume, "affine", grid.affine)
    if tuple(volume.shape) != (channels, *grid.shape) or not np.allclose(affine, grid.affine):
        raise ConfigError(
            f"preprocess.{steps}: it changed the grid or the channels of the {key}, so masks could not "
            "be put back on the scan. Use preprocess.spacing and preprocess.orientation for that."
        )
    return torch.as_tensor(np.asarray(volume)).contiguous()
