"""Signs of a fault in one part of a structure.

Each looks for a shape that a slip of the hand leaves, and weighs it by the model's doubt. So a gap or a second
piece that the model sees too counts for nothing.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from segpilot.evaluation.audit.comparison import Comparison, Structure
from segpilot.evaluation.audit.label_files import voxel_at
from segpilot.evaluation.audit.observation import Observation
from segpilot.preflight.scan.facts import Gap

ENDS = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))
SURE = 3.0  # log odds of 20 to 1
CUBE = np.ones((3, 3, 3), bool)


def _observe(structure: Structure, voxels: np.ndarray, reason: str, variant: str = "") -> Observation:
    box = structure.box
    return Observation(box.doubt[voxels].sum(), structure.number, box.most_doubted(voxels), reason, variant)


def _in_slices(mask: np.ndarray, axis: int, first: int, last: int) -> np.ndarray:
    """The part of the mask in the slices from `first` to `last`."""
    positions = np.indices(mask.shape, sparse=True)[axis]
    return mask & (positions >= first) & (positions <= last)


def skipped_slices(structure: Structure) -> Iterator[Observation]:
    """Slices without the class lie between slices with it. The gaps are those that the preflight looks at."""
    if structure.shape is None:
        return
    agreed = structure.labelled & structure.predicted
    for gap in structure.shape.gaps:
        skipped = _in_slices(structure.missed, gap.axis, gap.first, gap.last)
        before, after = np.split(agreed, [gap.first], gap.axis)
        if skipped.any() and before.any() and after.any():  # else one side is a stray piece
            reason = f"{_slices_in_file(structure, gap)} empty between labelled ones of {structure.name}"
            yield _observe(structure, skipped, reason)


def _slices_in_file(structure: Structure, gap: Gap) -> str:
    """As in 'slices 14 to 17 along axis 2 are', counted in the label's own file."""
    box = structure.box
    file_grid = box.files[structure.number].grid
    steps_mm = box.grid.voxels_in(file_grid)[:3, gap.axis] * file_grid.spacing
    file_axis = int(np.abs(steps_mm).argmax())
    numbers = []
    for index in (gap.first, gap.last):
        voxel = np.array(gap.voxel)
        voxel[gap.axis] = index
        numbers.append(voxel_at(box.position_of(voxel), file_grid)[file_axis])
    if numbers[0] == numbers[1]:
        return f"slice {numbers[0]} along axis {file_axis} is"
    return f"slices {min(numbers)} to {max(numbers)} along axis {file_axis} are"


def stray_piece(structure: Structure) -> Iterator[Observation]:
    """A separate piece of the class, most of which the model doesn't find."""
    if structure.shape is None or structure.shape.piece_count < 2:
        return
    box = structure.box
    pieces, _ = ndimage.label(structure.labelled, CUBE)
    piece = _most_doubted_piece(structure, pieces, main=[np.bincount(pieces[structure.labelled]).argmax()])
    if piece is None:
        return
    # The tip of a hollow organ can hang on by its content alone, and models often miss tips.
    in_background = np.bincount(box.prediction[piece]).argmax() == 0
    if in_background and (box.label[ndimage.binary_dilation(piece, CUBE) & ~piece] > 0).any():
        return
    yield _observe(structure, piece, _piece_in_words(structure, piece))


def stray_piece_in_slice(structure: Structure) -> Iterator[Observation]:
    """The same within one thick slice, where a piece can touch the next slice's structure by chance."""
    box = structure.box
    if len(box.fine_axes) != 2:
        return
    pieces, _ = ndimage.label(structure.labelled, box.neighbours())
    slice_axis = int(box.grid.spacing.argmax())
    largest = []
    for section in np.moveaxis(pieces, slice_axis, 0):
        if section.any():
            largest.append(np.bincount(section[section > 0]).argmax())
    piece = _most_doubted_piece(structure, pieces, main=largest)
    if piece is not None:
        yield _observe(structure, piece, _piece_in_words(structure, piece))


def _most_doubted_piece(structure: Structure, pieces: np.ndarray, main: Sequence[np.intp]) -> np.ndarray | None:
    """Of the numbered pieces other than the `main` ones. It is given as the voxels that the model disputes."""
    sizes = np.bincount(pieces[structure.labelled])
    disputed = pieces[structure.extra]
    doubt = np.bincount(disputed, structure.box.doubt[structure.extra], minlength=len(sizes))
    doubt[np.bincount(disputed, minlength=len(sizes)) <= sizes / 2] = 0
    doubt[list(main)] = 0
    if not doubt.any():
        return None
    return (pieces == doubt.argmax()) & structure.extra


def _piece_in_words(structure: Structure, piece: np.ndarray) -> str:
    box = structure.box
    instead = box.name_of(np.bincount(box.prediction[piece]).argmax())
    return f"{structure.name} has a separate piece of {box.millilitres(piece)}, where the model finds {instead}"


def odd_contact(structure: Structure) -> Iterator[Observation]:
    """How much the class borders on each other one, where the model objects. Some pairs never touch."""
    box = structure.box
    for other in np.unique(box.label[structure.outer_rim]).tolist():
        if not 0 <= other < structure.number:  # each pair is seen from one side
            continue
        theirs = structure.outer_rim & (box.label == other)
        ours = structure.extra & ndimage.binary_dilation(theirs, box.neighbours())
        disputed = ours | (theirs & (box.doubt > 0))
        if disputed.any():
            reason = f"{structure.name} borders on {box.name_of(other)} more than usual, where the model objects"
            yield _observe(structure, disputed, reason, str(other))


def crack(box: Comparison) -> Iterator[Observation]:
    """Background that is nearly surrounded by labelled voxels, and that the model fills."""
    filled = (box.label == 0) & (box.prediction > 0)
    weights = (box.density(box.label > 0) - 0.6).clip(0) * box.doubt * filled
    if weights.any():
        deepest = weights >= 0.8 * weights.max()
        number = int(np.bincount(box.prediction[deepest]).argmax())
        position = box.most_doubted(deepest & (box.prediction == number))
        reason = f"the label leaves a crack of background, where the model finds {box.name_of(number)}"
        yield Observation(weights.sum(), number, position, reason)


def kink(structure: Structure) -> Iterator[Observation]:
    """A sharp inward corner of the outline beside disputed voxels, as a bulge or a bite leaves it."""
    box = structure.box
    disputed = structure.missed | structure.extra
    if not structure.labelled.any() or not disputed.any():
        return
    hollowness = (box.density(structure.labelled) - 0.5).clip(0)
    doubt = box.window_mean(box.doubt * disputed)
    doubt_nearby = ndimage.maximum_filter(doubt, box.window)
    for variant, outside in (("background", box.label == 0), ("classes", (box.label > 0) & ~structure.labelled)):
        strength = box.window_mean(hollowness * outside) * doubt_nearby
        if strength.max() < 1e-6:
            continue
        corner = strength == strength.max()
        nearby = disputed & ndimage.maximum_filter(corner, 2 * box.window - 1)
        if nearby.any():
            position = box.most_doubted(nearby & (doubt >= 0.9 * doubt[nearby].max()))
            reason = f"the outline of {structure.name} has a bulge or a bite that the model doesn't find"
            yield Observation(strength.max(), structure.number, position, reason, variant)


def hole(structure: Structure) -> Iterator[Observation]:
    """A part that the model finds, that the label lacks, and that the label's class encloses along some axis."""
    box = structure.box
    enclosed = np.zeros(box.label.shape, int)
    for axis in range(3):
        before = np.logical_or.accumulate(structure.labelled, axis)
        after = np.flip(np.logical_or.accumulate(np.flip(structure.labelled, axis), axis), axis)
        enclosed += before & after
    voxels = structure.missed & (enclosed == 3) & (box.label == 0)
    if voxels.any():
        piece = box.heaviest_piece(voxels)
        yield _observe(
            structure, piece, f"{structure.name} has a hole of {box.millilitres(piece)} that the model fills"
        )


def cut_end(structure: Structure) -> Iterator[Observation]:
    """The class ends in a flat face, and the model goes on beyond it."""
    box = structure.box
    if not structure.labelled.any():
        return
    for axis in range(3):
        labelled = np.moveaxis(structure.labelled, axis, 0)
        slices = np.flatnonzero(labelled.any(axis=(1, 2)))
        for end, last, beyond in zip(ENDS[axis], slices[[0, -1]], (slices[0] - 1, slices[-1] + 1), strict=True):
            if not 0 <= beyond < len(labelled):
                continue
            voxels = _in_slices(structure.missed, axis, beyond, beyond) & (box.label == 0)
            voxels &= np.expand_dims(labelled[last], axis)
            if voxels.any():
                reason = f"{structure.name} stops short at its {end} end, where the model goes on"
                # A class that ends before its neighbours is another matter than a label that ends as a whole.
                others_go_on = (box.label.take(beyond, axis) > 0).any()
                yield _observe(structure, voxels, reason, f"{end} {others_go_on}")


def disputed_spot(structure: Structure) -> Iterator[Observation]:
    """The highest mean doubt in a small window. Honest disagreement is a thin sheet along the outline, and low here."""
    box = structure.box
    for variant, disputed in _disputes(structure):
        density = box.window_mean(box.doubt * disputed)
        highest = density[disputed].max()
        spot = disputed & (density == highest)
        pieces, _ = ndimage.label(disputed)
        piece = pieces == pieces[spot][0]
        position = box.most_doubted(piece & (density >= 0.9 * highest))
        yield Observation(highest, structure.number, position, _dispute_in_words(structure, piece), variant)


def disputed_region(structure: Structure) -> Iterator[Observation]:
    """The largest connected region where the model is sure of another class."""
    box = structure.box
    for variant, disputed in _disputes(structure):
        sure = disputed & (box.doubt > SURE)
        if sure.any():
            piece = box.heaviest_piece(sure)
            yield _observe(structure, piece, _dispute_in_words(structure, piece), variant)


def _disputes(structure: Structure) -> Iterator[tuple[str, np.ndarray]]:
    """The three ways in which voxels can be disputed. Each has its own norm."""
    box = structure.box
    kinds = {
        "left out": structure.missed & (box.label == 0),
        "added": structure.extra & (box.prediction == 0),
        "another class": structure.extra & (box.prediction > 0),
    }
    for variant, disputed in kinds.items():
        if disputed.any():
            yield variant, disputed


def _dispute_in_words(structure: Structure, piece: np.ndarray) -> str:
    box = structure.box
    labelled = box.name_of(np.bincount(box.label[piece]).argmax())
    predicted = box.name_of(np.bincount(box.prediction[piece]).argmax())
    return f"the label has {labelled} in {box.millilitres(piece)} where the model finds {predicted}"
