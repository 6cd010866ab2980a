"""All that is kept of a case after one pass over its files. Stored as JSON, by content and settings."""

import numpy as np
from pydantic import BaseModel, ConfigDict

VERSION = 1  # raise it with any change to what a fact means
LEVELS = np.array([0.005, *np.linspace(0.025, 0.975, 20), 0.995])  # the quantiles that are kept


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Fault(Record):
    """What can be said of one file without looking at the others."""

    code: str
    file: str
    cause: str
    note: bool = False
    spot: list[int] | None = None  # a voxel of the image
    cures: list[str] = []


class ValueFacts(Record):
    """Of one source value in one label."""

    voxels: int
    first: list[int]  # in the label's file
    spot: list[int]  # a voxel of the image, near the middle of the value's
    centre: list[float]  # as a share of the field of view, towards right, anterior and superior
    survivors: int  # on the network's grid
    cropped_away: bool = False
    intensities: list[list[float]] = []  # a channel's quantiles at LEVELS, over a sample of these voxels


class ChannelFacts(Record):
    file: str
    lowest: float
    highest: float
    quantiles: list[float]


class CaseFacts(Record):
    digests: dict[str, str] = {}
    faults: list[Fault] = []
    spacing: list[float] = []  # these three follow the axes after reorienting
    field_of_view: list[float] = []
    target_shape: list[int] = []  # resampled and cropped
    channels: list[ChannelFacts] = []  # empty if the image is unreadable
    fingerprint: str = ""
    values: dict[int, ValueFacts] = {}  # empty if the label is unusable
    roughness: float = 0.0  # how often the label changes, by voxels of any but its commonest value


def share_between(quantiles: list[float], low: float, high: float) -> float:
    evenly_spaced = np.array(quantiles[1:-1])
    return float(((evenly_spaced > low) & (evenly_spaced < high)).mean())


def middle(quantiles: list[float]) -> float:
    return float(np.median(quantiles))
