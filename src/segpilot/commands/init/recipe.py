"""The choices that follow from the kind of data: preprocessing, augmentation, loss, sampling and schedule."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from segpilot.commands.init.anatomy import Anatomy
from segpilot.commands.init.draft import Entries
from segpilot.commands.init.geometry import Geometry
from segpilot.config.yaml_text import Entry
from segpilot.formats.grid import format_shape, median_spacing
from segpilot.preflight.rules.recipe import sided_pairs, slice_axes
from segpilot.preflight.scan.facts import LEVELS, ChannelFacts
from segpilot.preflight.survey import Survey

VERY_THICK = 3  # times the spacing within a slice; nnU-Net's threshold
OFTEN_ABSENT = 0.1  # if this share of the cases lack a class, the loss charges for its false positives
CLASSES_IN_PLAIN_DICE = 6  # the weight of the Dice term is the root of how many times more classes there are
WIDEST_FRAME = 1 / 3  # of a scan; more zeros than that are a background that tells where the object ends
OUTLIER = 4  # standard deviations from the mean
LEFT_RIGHT = 0  # the axis, in RAS

# In Hounsfield units.
AIR = -1000
SOFT_TISSUE_END = 350  # enhanced vessels and kidneys lie below it, and bone above
MARGIN = 150  # on either side of the classes, for what surrounds them
CT_SHIFT = 30  # as between scanners and phases of contrast
CT_NOISE = 20


def orientation(survey: Survey) -> Entry:
    if any(slice_axes(survey)):
        return Entry(
            "slices-last", "The scans' thick slices lie along different axes, so that axis is moved to the end."
        )
    return Entry("RAS", "Each scan is reoriented, so that its axes point right, anterior and superior.")


def native_spacing(survey: Survey) -> Entry:
    """The spacing that loses least of the scans, by nnU-Net's rule. A short run may get a coarser one later."""
    spacings = np.array([facts.spacing for case, facts in survey.imaged if case.part == "training"])
    chosen = list(median_spacing(list(spacings)))
    finest = format_shape(spacings.min(axis=0))
    coarsest = format_shape(spacings.max(axis=0))
    reason = "All training cases have this voxel size, in mm."
    if finest != coarsest:
        reason = f"This is the training cases' median voxel size, in mm. Their sizes run from {finest} to {coarsest}."
    thickest = int(np.argmax(chosen))
    if chosen[thickest] >= VERY_THICK * np.median(chosen):
        chosen[thickest] = float(f"{np.percentile(spacings[:, thickest], 10):.5g}")
        reason += " Thick slices resample badly, so the slice axis gets the 10th percentile instead."
    return Entry(chosen, reason)


def window(survey: Survey) -> Entry:
    modality = survey.config.data.modality
    windows = []
    for channel, name in enumerate(modality):
        windows.append(ct_window(_class_quartiles(survey, channel)) if name.upper() == "CT" else None)
    if not any(windows) and "CT" in map(str.upper, modality):
        return Entry(None, "No labelled structure gives an intensity window, so each scan is z-scored.")
    if not any(windows):
        return Entry(None, f"{modality[0]} has no fixed intensity scale, so each scan is z-scored and gets no window.")
    reason = (
        "The window, in Hounsfield units, holds the middle half of each class's values, with a margin. If a class is "
        "soft tissue, bone is clipped. Scans are cropped to what is brighter than the window's lower end."
    )
    if len(windows) == 1:
        return Entry(windows[0], reason)
    return Entry(windows, reason)


def padding(survey: Survey) -> Entries:
    """Keep a frame of zeros out of the z-scores, where it would be an outlier that squeezes the tissue's contrast."""
    config = survey.config
    if any(config.data.is_ct(channel) for channel in range(len(config.data.modality))):
        return {}
    channels = [channel for case, facts in survey.imaged if case.part == "training" for channel in facts.channels]
    if 2 * sum(map(_is_framed, channels)) <= len(channels):
        return {}
    reason = (
        "Most scans are padded with zeros, which lie far below their tissue's values. So only the other voxels are "
        "z-scored, and the padding gets their mean."
    )
    return {
        "preprocess.before": Entry([{"name": "NormalizeIntensityd", "nonzero": True, "channel_wise": True}], reason)
    }


def _is_framed(channel: ChannelFacts) -> bool:
    if not any(padding.value == 0 and padding.share < WIDEST_FRAME for padding in channel.paddings):
        return False
    tissue = [value for value in channel.quantiles[1:-1] if value != 0]  # these quantiles are evenly spaced
    return bool(0 < OUTLIER * np.std(tissue) < np.mean(tissue))


def _class_quartiles(survey: Survey, channel: int) -> np.ndarray:
    """A row for each foreground class: its lower and upper quartile in a usual training case."""
    by_class = defaultdict(list)
    for case, facts in survey.imaged:
        if case.part != "training":
            continue
        for number, values in survey.classes(facts).items():
            for value in values:
                if number > 0 and channel < len(value.intensities):
                    by_class[number].append(np.interp([0.25, 0.75], LEVELS, value.intensities[channel]))
    return np.array([np.median(of_class, axis=0) for of_class in by_class.values()])


def ct_window(quartiles: np.ndarray) -> list[int] | None:
    """The window for classes with these quartiles, in Hounsfield units."""
    if not len(quartiles) or not np.isfinite(quartiles).all():
        return None
    lower, upper = quartiles.T
    low = lower.min() - MARGIN
    high = upper.max() + MARGIN
    if upper.min() < SOFT_TISSUE_END:  # bone stays plain to see when it is clipped, and soft tissue needs the range
        high = min(high, SOFT_TISSUE_END + MARGIN)
    if lower.min() > AIR - MARGIN:  # scans are cropped to what lies above the floor, which is then the body
        low = max(low, AIR + 10)
    return [math.floor(low / 10) * 10, math.ceil(high / 10) * 10]


def augmentation(survey: Survey, anatomy: Anatomy, geometry: Geometry) -> Entries:
    intensity = _intensity_changes(survey)
    transforms = [_rotation_and_scaling(anatomy, geometry), *intensity.value]
    within = " within the slices" if _stays_in_its_slices(anatomy, geometry) else ""
    reason = f"Each batch gets rotation and scaling{within}, and {intensity.reason}."

    if pairs := sided_pairs(survey):
        names = " and ".join(survey.config.names[number] for number in pairs[0])
        reason += f" There is no left-right flip, since it could confuse {names}."
        return {"batch_augment": Entry(transforms, reason)}
    if geometry.patch[LEFT_RIGHT] == 1:  # a flip would leave a sagittal slice as it is
        return {"batch_augment": Entry(transforms, reason)}

    flip = {"name": "RandFlip", "prob": 0.5, "spatial_axis": LEFT_RIGHT}
    return {
        "batch_augment": Entry(
            [flip, *transforms],
            f"{reason} Patches are also flipped left to right. That is safe, because no class is the mirror image of "
            "another, as the two kidneys are.",
        ),
        "inference.mirror": Entry(
            True,
            "Prediction averages the scan's result with that of its left-right mirror image. That gains a little Dice, "
            "and takes twice as long.",
        ),
    }


def _intensity_changes(survey: Survey) -> Entry:
    widths = [window[1] - window[0] for window in survey.config.preprocess.window or [] if window]
    if not widths:
        transforms = [
            {"name": "RandScaleIntensity", "prob": 0.3, "factors": 0.25},
            {"name": "RandShiftIntensity", "prob": 0.3, "offsets": 0.3},
            {"name": "RandGaussianNoise", "prob": 0.15, "std": 0.4},
            {"name": "RandAdjustContrast", "prob": 0.3, "gamma": [0.7, 1.5]},
        ]
        return Entry(transforms, "changes of brightness, noise and contrast")
    # A CT's values are calibrated, so they get only small changes, of the same number of HU under any window.
    transforms = [
        {"name": "RandShiftIntensity", "prob": 0.3, "offsets": round(CT_SHIFT / max(widths), 3)},
        {"name": "RandGaussianNoise", "prob": 0.15, "std": round(CT_NOISE / max(widths), 3)},
    ]
    return Entry(
        transforms, f"a shift of up to {CT_SHIFT} HU and noise of up to {CT_NOISE} HU, as shares of the window"
    )


def _stays_in_its_slices(anatomy: Anatomy, geometry: Geometry) -> bool:
    """Thick slices blur when they are mixed, and a thin slab that is tilted would be mostly padding."""
    is_thin = geometry.view[anatomy.slice_axis] < geometry.view.max() / 3
    return geometry.has_thick_slices or bool(is_thin)


def _rotation_and_scaling(anatomy: Anatomy, geometry: Geometry) -> dict[str, Any]:
    probability = 0.3
    radians = [0.26] * 3
    scaling = [0.15] * 3
    if _stays_in_its_slices(anatomy, geometry):
        probability = 0.5
        radians = [0.0] * 3
        radians[anatomy.slice_axis] = 0.52
        scaling = [0.2] * 3
        scaling[anatomy.slice_axis] = 0.0
    return {
        "name": "RandAffine",
        "prob": probability,
        "rotate_range": radians,
        "scale_range": scaling,
        "padding_mode": "border",
    }


def loss(survey: Survey, anatomy: Anatomy, geometry: Geometry) -> Entry:
    settings: dict[str, Any] = {"name": "BalancedDiceCELoss"}
    reason = "The loss is Dice plus a cross-entropy that favours small classes at first, so that all are learnt."
    share_of_scan = np.prod(np.minimum(geometry.view / anatomy.scan, 1))
    if share_of_scan >= 0.5:
        settings["batch"] = False
        reason += " A patch holds most of a scan, so Dice is computed for each patch, and not over the batch."
    dice_weight = math.isqrt(survey.config.num_classes // CLASSES_IN_PLAIN_DICE)
    if dice_weight > 1:
        settings["lambda_dice"] = dice_weight
        reason += " Dice is a mean over many classes here, so lambda_dice gives each of them more weight."
    else:
        settings["fade"] = 0.4
        reason += " The favour makes structures too large, so it ends after the share of the run that fade gives."
    if absent := shares_without_class(survey):
        settings["lambda_false"] = absent
        reason += (
            " lambda_false charges for false positives of the classes that some scans don't have. Each weight is the "
            "share of the training cases without that class."
        )
    return Entry(settings, reason)


def shares_without_class(survey: Survey) -> dict[str, float]:
    """By name, for each class that is often absent: the share of the training cases that are known not to have it."""
    if survey.config.train_on != "classes":
        return {}
    known: Counter[int] = Counter()
    absent: Counter[int] = Counter()
    for case, facts in survey.labelled:
        if case.part == "training":
            annotated = set(survey.annotated(case)) - {0}
            known.update(annotated)
            absent.update(annotated - survey.classes(facts).keys())
    shares = {survey.config.names[number]: round(absent[number] / known[number], 2) for number in sorted(absent)}
    return {name: share for name, share in shares.items() if OFTEN_ABSENT <= share < 1}


def training() -> Entries:
    return {
        "train.schedule": Entry(
            "cosine", "The learning rate falls to 0, so that the weights have settled when the run ends."
        ),
        "train.warmup": Entry(0.03, "During this share of the run, the learning rate rises from 0."),
        "train.clip_grad_norm": Entry(2, "Clipping the gradients limits the harm that one unusual batch can do."),
        "train.balance_classes": Entry(True, "Small classes get as many patches as large ones."),
        "train.foreground_share": Entry(
            0.67, "This share of the patches is placed on a structure. The others are placed anywhere in the scan."
        ),
        "train.patch_placement": Entry(
            "anywhere",
            "A patch that is placed on a structure is shifted at random, so the structure isn't always centred.",
        ),
    }
