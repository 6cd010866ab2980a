"""A body in air, for the preflight's checks of where a label lies and what surrounds a scan."""

import numpy as np

from builders import alarms, preflight, save

SHAPE = (36, 32, 20)
AFFINE = np.diag([2.0, 2.0, 2.0, 1.0]) + np.eye(4, k=3) * 7
X, Y, Z = np.indices(SHAPE)
BODY = ((X - 17.5) / 16) ** 2 + ((Y - 12) / 10) ** 2 < 1  # it lies towards the back, as on a table


def ball(centre, radius):
    return (X - centre[0]) ** 2 + (Y - centre[1]) ** 2 + (Z - centre[2]) ** 2 <= radius**2


def body_case(seed, modality="CT"):
    """An image, and a label with a large and a small organ."""
    random = np.random.default_rng(seed)
    label = np.zeros(SHAPE, np.uint8)
    label[ball((11, 9, 8 + seed % 2), 4.2)] = 1
    label[ball((24, 11, 12), 3.1)] = 2
    air, tissues = (-1000, [-40, 100, 220]) if modality == "CT" else (12, [400, 650, 1000])
    image = np.where(BODY, np.take(tissues, label), air) + random.normal(0, 8, SHAPE)
    if modality != "CT":
        image = np.abs(image)
    return image.astype(np.int16), label


def write_bodies(change=None, modality="CT", names=None, only=None, affine=AFFINE):
    """Cases in data/. `change(image, label)` returns what to save for the cases numbered in `only`, or for all."""
    for number, name in enumerate(names or [f"case{number}" for number in range(6)]):
        image, label = body_case(number, modality)
        if change and (only is None or number in only):
            image, label = change(image, label)
        save(f"data/images/{name}.nii.gz", image, affine)
        save(f"data/labels/{name}.nii.gz", label, affine)


def body_report(modality="CT", **changes):
    settings = {"data": {"modality": modality, **changes.pop("data", {})}}
    if modality != "CT":
        settings["preprocess"] = {"window": None}
    return preflight(**(settings | changes))


def body_alarms(modality="CT", **changes):
    return alarms(body_report(modality, **changes))
