"""The plan sizes that `init` chooses among, and how one of them is fitted to a data set."""

import math
from dataclasses import dataclass, replace

import numpy as np

from segpilot.commands.init.anatomy import Anatomy
from segpilot.commands.init.draft import Entries
from segpilot.commands.init.geometry import MOST_BLUR, Geometry, Limits, fit_geometry
from segpilot.config import Config
from segpilot.config.networks import Arguments, dynunet_shape
from segpilot.config.schema import Component
from segpilot.config.yaml_text import Entry
from segpilot.formats.grid import format_shape

LOSS_BYTES_PER_CLASS = 28  # for each voxel, since the loss holds several float32 copies of the logits
PARTIAL_LABEL_BYTES_PER_CLASS = 12  # for the further copies in which unannotated classes join the background
# Batch norm keeps a CT's units, which instance norm rescales in each patch. A CPU is faster with both of these.
LEAN_BLOCKS = {"norm_name": "batch", "res_block": False}
GELU = {"act_name": "gelu"}  # a narrow DynUNet learns small lesions faster with it than with leaky ReLU
LARGEST_BATCH_SHARE = 0.05  # of all the training voxels, as in nnU-Net
LARGEST_BATCH = 16
LARGEST_WINDOW_SIDE = 512  # voxels
WINDOW_SHARE = 0.75  # of a slice's width


@dataclass(frozen=True)
class Width:
    """One network at one width.

    Args:
        arguments: What the config's `model` holds.
        bytes_per_voxel: The activations that a step saves for the backward pass, with a margin.
        fixed_gb: The weights, the optimiser and the workspace.
        lr: The learning rate.
        optimizer: ConvMuon where it was measured, since it learns far more from each step.
        keep_norm: ConvMuon's argument. A UNETR needs it, since no norm follows its transformer's inner outputs.
    """

    arguments: Arguments
    bytes_per_voxel: int
    fixed_gb: float
    lr: float
    optimizer: str = "AdamW"
    keep_norm: bool = False

    def gigabytes(self, voxels: float, config: Config) -> float:
        """The GPU memory that a step on a batch of this many voxels is expected to take."""
        return self.fixed_gb + voxels * self._bytes_with_loss(config) / 1e9

    def voxels_in(self, gigabytes: float, config: Config) -> float:
        """How many voxels a batch may have in this much memory."""
        return (gigabytes - self.fixed_gb) * 1e9 / self._bytes_with_loss(config)

    def _bytes_with_loss(self, config: Config) -> int:
        per_class = LOSS_BYTES_PER_CLASS + (PARTIAL_LABEL_BYTES_PER_CLASS if config.labels.annotated else 0)
        return self.bytes_per_voxel + per_class * config.num_classes

    def for_classes(self, num_classes: int) -> "Width":
        """The last layer tells the classes apart by the first level's features, so more classes need more of those."""
        least = 8 * math.ceil(math.log2(2 * num_classes) / 4)  # 8 for up to 8 classes, 16 for 128, and 24 for 2048
        name = next(name for name in ("filters", "feature_size", "init_filters") if name in self.arguments)
        first = self.arguments[name][0] if name == "filters" else self.arguments[name]
        if first >= least:
            return self

        if name == "filters":
            deeper = [max(count, 32 * level) for level, count in enumerate(self.arguments[name][1:], start=1)]
            wider: int | list[int] = [least, *deeper]
        else:
            unit = 12 if first % 12 == 0 else 8  # SwinUNETR takes only multiples of 12
            wider = least = unit * math.ceil(least / unit)
        return replace(
            self, arguments=self.arguments | {name: wider}, bytes_per_voxel=self.bytes_per_voxel * least // first
        )


def _unetr(features: int, hidden: int, mlp: int, heads: int) -> Arguments:
    return {
        "feature_size": features,
        "hidden_size": hidden,
        "mlp_dim": mlp,
        "num_heads": heads,
        "proj_type": "perceptron",
    }


def _dynunet(first: int) -> Arguments:
    return {"filters": [min(first * 2**level, 320) for level in range(6)], "res_block": True}


def _mednext(first: int, blocks: list[int]) -> Arguments:
    return {
        "init_filters": first,
        "kernel_size": 3,
        "use_residual_connection": True,
        "blocks_down": blocks,
        "blocks_up": blocks,
    }


WIDTHS = {
    "unetr": {
        "small": Width(_unetr(8, 48, 96, 4) | LEAN_BLOCKS, 700, 1.0, 0.05, "ConvMuon", keep_norm=True),
        "medium": Width(_unetr(16, 96, 192, 4) | LEAN_BLOCKS, 1400, 1.0, 0.03, "ConvMuon", keep_norm=True),
        "full": Width(_unetr(16, 768, 3072, 12), 1500, 2.5, 1e-4),
    },
    "swinunetr": {
        "small": Width({"feature_size": 12}, 4000, 1.0, 1e-3),
        "medium": Width({"feature_size": 24}, 5000, 1.3, 5e-4),
        "full": Width({"feature_size": 48}, 7000, 2.0, 2e-4),
    },
    "dynunet": {
        "small": Width(_dynunet(8) | LEAN_BLOCKS | GELU, 670, 1.0, 0.02, "ConvMuon"),
        "medium": Width(_dynunet(16) | LEAN_BLOCKS | GELU, 1250, 1.2, 0.01, "ConvMuon"),
        "full": Width(_dynunet(32), 1800, 1.5, 1e-3),
    },
    "segresnet": {  # under CUDA's autocast, its group norms and its upsampling keep their inputs in float32
        "small": Width({"init_filters": 8}, 1000, 1.0, 3e-3),
        "medium": Width({"init_filters": 16}, 1900, 1.1, 2e-3),
        "full": Width({"init_filters": 32}, 3800, 1.3, 1e-3),
    },
    "mednext": {
        "small": Width(_mednext(8, [1, 1, 1]), 1100, 1.0, 3e-3),
        "medium": Width(_mednext(16, [1, 1, 1]), 2200, 1.1, 3e-3),
        "full": Width(_mednext(32, [2, 2, 2, 2]), 5600, 1.3, 1e-3),  # the published MedNeXt-S
    },
}


@dataclass(frozen=True, kw_only=True)
class PlanSize(Limits):
    """One size of plan. Each takes up to four times as long for a step as the one below it.

    Args:
        width: The network.
        least_steps: With time for fewer steps than this, the next smaller size does better.
        batch_size: The patches of a step. With a single patch, torch would choose a far slower convolution on the CPU.
        fills_memory: Whether memory that the patch leaves free goes to a larger batch.
    """

    width: Width
    least_steps: int
    batch_size: int = 2
    fills_memory: bool = False


def volume_sizes(model: str) -> list[PlanSize]:
    """The plan sizes for a network that sees a box of voxels."""
    small, medium, full = WIDTHS[model].values()
    return [
        PlanSize(32**3, blur=MOST_BLUR, least_depth=16, width=small, least_steps=0),
        PlanSize(40**3, blur=MOST_BLUR, least_depth=16, width=small, least_steps=3000),
        PlanSize(40**3, blur=MOST_BLUR, least_depth=16, width=medium, least_steps=3000),
        PlanSize(50**3, blur=0.1, least_depth=16, width=medium, least_steps=3000),
        PlanSize(64**3, blur=0.08, least_depth=24, width=medium, least_steps=3000),
        PlanSize(96**3, blur=0.05, least_depth=32, width=medium, least_steps=3000),
        PlanSize(128**3, blur=0.03, least_depth=48, width=full, least_steps=4000),
        PlanSize(192**3, blur=0.03, least_depth=48, width=full, least_steps=10_000, fills_memory=True),
    ]


def _slice_size(filters: list[int], side: int, blur: float, least_steps: int, batch_size: int) -> PlanSize:
    # A slice has too few voxels for instance norm's statistics to hold from one window to the next.
    width = Width({"filters": filters, "norm_name": "batch"} | GELU, 58 * filters[0], 1.0, 0.01, "ConvMuon")
    return PlanSize(side**2, blur, least_depth=1, width=width, least_steps=least_steps, batch_size=batch_size)


def slice_sizes() -> list[PlanSize]:
    """The plan sizes for thick slices. A DynUNet sees single slices until there is time for the full 3D network."""
    return [
        _slice_size([8, 16, 32, 48, 64], side=64, blur=MOST_BLUR, least_steps=0, batch_size=4),
        _slice_size([16, 32, 48, 64, 96], side=64, blur=MOST_BLUR, least_steps=1500, batch_size=8),
        _slice_size([16, 32, 48, 64, 96], side=80, blur=MOST_BLUR, least_steps=5000, batch_size=8),
        _slice_size([24, 48, 96, 128, 160], side=96, blur=MOST_BLUR, least_steps=15_000, batch_size=8),
        _slice_size([32, 64, 96, 128, 192], side=128, blur=0.1, least_steps=20_000, batch_size=8),
        *volume_sizes("dynunet")[-2:],
    ]


@dataclass(frozen=True)
class Candidate:
    """One possible size of plan."""

    model: str
    size: PlanSize
    geometry: Geometry
    batch_size: int
    estimated_gb: float

    @property
    def patch_voxels(self) -> int:
        return math.prod(self.geometry.patch)

    @property
    def batch_voxels(self) -> int:
        return self.batch_size * self.patch_voxels

    def is_like(self, other: "Candidate") -> bool:
        """Small scans give the same plan for several sizes."""
        same_network = self.size.width == other.size.width
        return same_network and self.geometry == other.geometry and self.batch_size == other.batch_size


def fit_size(
    config: Config, model: str, size: PlanSize, anatomy: Anatomy, memory_gb: float, coarsest: float = math.inf
) -> Candidate | None:
    """The plan of this size for this data set, or None if its smallest patch doesn't fit in the memory."""
    size = replace(size, width=size.width.for_classes(config.num_classes))
    config = config.model_copy(update={"model": Component(name=model, **size.width.arguments)})
    room = size.width.voxels_in(memory_gb, config)
    geometry = fit_geometry(config, anatomy, size, min(size.patch_voxels, room / size.batch_size), coarsest)
    patch_voxels = math.prod(geometry.patch)
    if size.batch_size * patch_voxels > room:
        return None

    batch_size = size.batch_size
    if size.fills_memory:
        training_voxels = anatomy.training_cases * np.prod(anatomy.scan / geometry.spacing)
        batch_voxels = min(room, LARGEST_BATCH_SHARE * training_voxels)
        batch_size = int(np.clip(batch_voxels // patch_voxels, batch_size, LARGEST_BATCH))
    estimated_gb = size.width.gigabytes(batch_size * patch_voxels, config)
    return Candidate(model, size, geometry, batch_size, estimated_gb)


def size_entries(candidate: Candidate, anatomy: Anatomy) -> Entries:
    """The keys that follow from the size. `model` still lacks its reason, which depends on what was measured."""
    geometry = candidate.geometry
    width = candidate.size.width
    entries = {
        "patch_size": Entry(list(geometry.patch), _describe_patch(candidate, anatomy)),
        "model": Entry({"name": candidate.model, **_network_arguments(candidate)}),
        "optimizer": _optimizer(width),
        "train.batch_size": Entry(candidate.batch_size, _describe_batch(candidate)),
    }
    if is_coarsened(candidate, anatomy):
        entries["preprocess.spacing"] = Entry(
            list(geometry.spacing),
            f"The voxel size in mm. It is coarser than the scans' ({format_shape(anatomy.spacing)}), so that a patch "
            "sees more of the anatomy. Resampled to it and back, the training labels keep a mean Dice of "
            f"{1 - anatomy.blur_at(min(geometry.spacing)):.2f}. Masks still come back on each scan's own grid.",
        )
    if anatomy.blur_at(min(geometry.spacing)) > MOST_BLUR:  # where the labels lose less, it gained nothing
        entries["train.interpolate_logits"] = Entry(
            np.flatnonzero((geometry.spacing != anatomy.spacing) & (np.array(geometry.patch) > 1)).tolist(),
            "Along these axes the scans are finer than the network's voxels, so prediction interpolates the logits. "
            "The loss does so too, or thin structures would come out too small.",
        )
    if candidate.model == "dynunet" and width != WIDTHS["dynunet"]["full"]:
        entries["train.short_axis_first"] = Entry(True, "The network permutes its axes internally, for speed on a CPU.")
    if candidate.size.slice_wise:
        entries["inference.window_size"] = Entry(
            _slice_window(candidate, anatomy),
            "With batch norm, the network can predict windows that are much larger than its patches, which is faster. "
            "Four of them overlap in a usual slice, and their mean has fewer false specks than one alone.",
        )
    return entries


def _optimizer(width: Width) -> Entry:
    settings = {"name": width.optimizer, "lr": width.lr, "weight_decay": 0.01}
    if width.optimizer == "AdamW":
        return Entry(settings, "This is AdamW's usual learning rate for a network of this size.")
    reason = "The optimiser ConvMuon (Muon for convolutions) trains a small network in far fewer steps than AdamW."
    if width.keep_norm:
        return Entry(settings | {"keep_norm": True}, f"{reason} keep_norm stops the activations from growing.")
    return Entry(settings, reason)


def _slice_window(candidate: Candidate, anatomy: Anatomy) -> list[int]:
    """A window that covers most of a usual slice, and that the network can halve as often as its patch."""
    geometry = candidate.geometry
    strides = dynunet_shape(geometry.patch, geometry.spacing, candidate.size.width.arguments)["strides"]
    divisors = np.prod(strides, axis=0)
    sides = np.clip(WINDOW_SHARE * anatomy.scan / geometry.spacing, geometry.patch, LARGEST_WINDOW_SIDE)
    sides[anatomy.slice_axis] = 1
    return (np.ceil(sides.round() / divisors) * divisors).astype(int).tolist()


def is_coarsened(candidate: Candidate, anatomy: Anatomy) -> bool:
    return not np.array_equal(candidate.geometry.spacing, anatomy.spacing)


def _network_arguments(candidate: Candidate) -> Arguments:
    arguments = dict(candidate.size.width.arguments)
    if candidate.model != "dynunet":
        return arguments

    patch = candidate.geometry.patch
    levels = len(dynunet_shape(patch, candidate.geometry.spacing, arguments)["strides"])
    arguments["filters"] = arguments["filters"][:levels]
    if candidate.size.slice_wise:
        arguments["kernel_size"] = [[min(3, side) for side in patch]] * levels
    if candidate.size.width == WIDTHS["dynunet"]["full"] and levels > 3:
        arguments |= {"deep_supervision": True, "deep_supr_num": 2, "deep_supr_output": "list"}
    return arguments


def _describe_patch(candidate: Candidate, anatomy: Anatomy) -> str:
    geometry = candidate.geometry
    view, scan, labelled = (_in_mm(sides) for sides in (geometry.view, anatomy.scan, anatomy.labelled))
    description = f"A patch covers {view}. A usual scan measures {scan}. Most scans' structures fit in {labelled}."
    if anatomy.reach:
        description += f" Most of the other classes come within {anatomy.reach:.0f} mm of a labelled voxel."
    if candidate.size.slice_wise:
        return f"{description} The slices are thick, so the network trains on single slices, which is much cheaper."
    if geometry.has_thick_slices and candidate.model != "dynunet":
        return f"{description} The slices are thick, and only --model dynunet fits its kernels to that."
    return description


def _in_mm(sides: np.ndarray) -> str:
    return f"{format_shape([float(f'{side:.3g}') for side in sides])} mm"


def _describe_batch(candidate: Candidate) -> str:
    if candidate.size.slice_wise:
        return "Batch norm needs slices of several cases."
    if candidate.batch_size > candidate.size.batch_size:
        return "The patch leaves memory free, which goes to the batch."
    return "The batch is kept small, which leaves memory for the patch."
