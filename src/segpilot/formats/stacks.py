"""Whether a folder of numbered pictures holds the slices of one scan, or many 2D cases."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np
from scipy import ndimage

from segpilot.errors import DataError
from segpilot.formats.pictures import Picture, numbered_slices, slice_files

MOST_ROLES = 3  # so many sibling folders may be images, masks and edges; more are cases
FOLDERS_SAMPLED = 6
PICTURES_SAMPLED = 25  # at most so many pictures are compared, spread evenly over a folder
PAIRS_SAMPLED = 6  # so many pairs of neighbouring pictures are compared in each folder
FEW_PICTURES = 12  # fewer in a folder may look like slices by chance
THUMBNAIL_SIDE = 16
UNRELATED = 0.75  # pictures are no slices if neighbours differ by this share of what distant ones differ by
IN_ORDER = 0.85  # in a stack, at least this share of the pictures lies between its two neighbours
LEAST_DIFFERENCE = 0.2  # in standard deviations of the pixels. Pictures that differ by less show no order either way


def case_folders(folders: list[Path], root: Path) -> list[Path]:
    """Those of the folders of numbered pictures that are one case each."""
    folders = _named_like_cases([folder for folder in folders if folder != root], root)
    share = _difference_in_sample(folders)  # fold1/ and fold2/ are named like cases too
    if share is not None and (share > UNRELATED or _have_many_pictures(folders)):
        return folders if share <= UNRELATED else []
    return [] if _are_numbered_on(folders) else folders


def are_surely_stacks(folders: list[Path]) -> bool:
    """Whether nearly every picture in these folders looks like a step from the one before it to the one after it.

    That holds for slices. In a collection, it holds for a third of the pictures, or for more if similar ones adjoin.
    """
    lies_between = []
    for folder in _sample(folders):
        files = slice_files(folder)
        thumbnails = []
        for file in files[:: len(files) // PICTURES_SAMPLED + 1]:
            try:
                thumbnails.append(_thumbnail(_grey(file)))
            except DataError:
                return True  # the question can wait until the damaged file is replaced
        for before, picture, after in zip(thumbnails, thumbnails[1:], thumbnails[2:], strict=False):
            step = max(np.std(picture - before), np.std(after - picture))
            if step > 0:
                lies_between.append(np.std(after - before) > step)
    return len(lies_between) >= FEW_PICTURES - 2 and bool(np.mean(lies_between) >= IN_ORDER)


def _sample(folders: list[Path]) -> list[Path]:
    return sorted(folders)[:: len(folders) // FOLDERS_SAMPLED + 1]


def _grey(file: Path) -> np.ndarray:
    return Picture(file).read().mean(axis=(2, 3))


def _have_many_pictures(folders: list[Path]) -> bool:
    return any(len(slice_files(folder)) >= FEW_PICTURES for folder in folders)


def _are_numbered_on(folders: list[Path]) -> bool:
    """Whether each folder goes on with other numbers, as the parts of a collection do. Stacks start anew."""
    numbers = {frozenset(numbered_slices(folder)) for folder in folders}  # a folder of masks has those of its images
    return len(numbers) > 1 and sum(map(len, numbers)) == len(frozenset().union(*numbers))


def _named_like_cases(folders: list[Path], root: Path) -> list[Path]:
    """The paths of cases' folders are equal except for one name, which holds a different number in each."""
    if len({folder.name for folder in folders}) == 1 and re.fullmatch(r"\D*\d+", folders[0].name):  # a lone case
        return folders
    rows = defaultdict(list)
    for folder in folders:
        parts = folder.relative_to(root).parts
        for depth, name in enumerate(parts):
            if folder.name != "micr":  # there, BIDS numbers its samples
                rows[parts[:depth], parts[depth + 1 :]].append((folder, tuple(re.findall(r"\d+", name))))
    cases = []
    for row in rows.values():
        if len({numbers for _, numbers in row if numbers}) > 1:
            cases += [folder for folder, numbers in row if numbers]
        elif len(row) > MOST_ROLES and len({slice_files(folder)[0].name for folder, _ in row}) == 1:
            cases += [folder for folder, _ in row]  # named cases, whose slices all have the same names
    return cases


def _difference_in_sample(folders: list[Path]) -> float | None:
    shares = [share for folder in _sample(folders) if (share := _difference_of_neighbours(folder)) is not None]
    return float(np.mean(shares)) if shares else None


def _difference_of_neighbours(folder: Path) -> float | None:
    """How much neighbouring pictures differ, as a share of how much distant ones do. None if they don't tell."""
    files = slice_files(folder)
    gap = len(files) // PICTURES_SAMPLED + 1  # in a large collection, direct neighbours are often of one patient
    starts = np.linspace(0, len(files) - 1 - gap, PAIRS_SAMPLED).astype(int).tolist()
    neighbours = {(start, start + gap) for start in starts}
    places = sorted({place for pair in neighbours for place in pair})
    distant = [(first, second) for first, second in itertools.combinations(places, 2) if second - first > gap]
    try:
        pictures = {place: _grey(files[place]) for place in places}
    except DataError:
        return None  # a damaged slice is reported when the stack is read
    if not distant or min(min(picture.shape) for picture in pictures.values()) < 2:
        return None
    # The even and the odd rows show the same things with other noise, so their product leaves the noise out.
    halves = {place: np.array([_thumbnail(each[::2]), _thumbnail(each[1::2])]) for place, each in pictures.items()}

    def difference(pairs: Collection[tuple[int, int]]) -> float:
        products = [np.cov((halves[first] - halves[second]).reshape(2, -1))[0, 1] for first, second in pairs]
        return float(np.sqrt(np.maximum(products, 0)).mean())

    if difference(distant) <= LEAST_DIFFERENCE * np.mean([picture.std() for picture in pictures.values()]):
        return None
    return difference(neighbours) / difference(distant)


def _thumbnail(picture: np.ndarray) -> np.ndarray:
    """The picture without its fine detail."""
    smooth = ndimage.uniform_filter(picture, np.maximum(np.array(picture.shape) // THUMBNAIL_SIDE, 1))
    return smooth[np.ix_(*(np.linspace(0, side - 1, THUMBNAIL_SIDE).astype(int) for side in picture.shape))]
