"""What is done to a predicted mask before it is written."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage


def keep_largest_components(classes: np.ndarray, numbers: Sequence[int]) -> None:
    """Turn all but the largest connected piece of each of these classes into background, in place."""
    for number, box in enumerate(ndimage.find_objects(classes) if numbers else (), 1):
        if number in numbers and box:
            pieces, _ = ndimage.label(classes[box] == number, np.ones((3, 3, 3)))
            largest = np.bincount(pieces[pieces > 0]).argmax()
            classes[box][(pieces > 0) & (pieces != largest)] = 0
