"""What a label with many values really is: a scan, a mask with a blurred edge, or one that was compressed."""

from collections.abc import Mapping

from segpilot.preflight.scan.facts import CaseFacts
from segpilot.preflight.scan.label import MANY_VALUES, ROUGH, SMOOTH


def holds_a_scan(facts: CaseFacts, num_classes: int) -> bool:
    """Whether the label has many values, which change from voxel to voxel, and are more than noise around two."""
    if any(fault.code == "label-is-image" for fault in facts.faults):
        return True
    if len(facts.values) <= max(MANY_VALUES, num_classes + 1) or facts.roughness <= ROUGH:
        return False
    if image_is_mask(facts):
        return True
    voxels = {value: entry.voxels for value, entry in facts.values.items()}
    return not noisy_peak(voxels) and not is_blurred(facts)


def image_is_mask(facts: CaseFacts) -> bool:
    """Whether the case's image has as few values as a label has, and fewer than its label."""
    if not facts.channels:
        return False
    values = max(channel.distinct_values for channel in facts.channels)
    return values <= MANY_VALUES or values < len(facts.values) / 2


def is_blurred(facts: CaseFacts) -> bool:
    """Whether the label rises from 0 through thin layers of ever higher values, as after interpolation."""
    values = sorted(facts.values)
    if len(values) < 5 or values[0] != 0 or values[-1] < 2 * min(len(values), 50):
        return False
    total = sum(entry.voxels for entry in facts.values.values())
    solid = facts.values[0].voxels + facts.values[values[-1]].voxels
    between = [facts.values[value] for value in values[1:-1]]
    thin = [entry for entry in between if entry.voxels < 3 * entry.runs]
    return solid > 0.4 * total and len(thin) >= 0.9 * len(between) and facts.turning < SMOOTH


def noisy_peak(voxels: Mapping[int, int]) -> int | None:
    """The foreground's value, if this is a mask of two values that lossy compression has smeared."""
    if len(voxels) < 6:
        return None
    for top in (255, 65535):
        if 0.85 * top <= max(voxels) <= 1.15 * top:
            near_top = [count for value, count in voxels.items() if value > 0.85 * top]
            between = [count for value, count in voxels.items() if 0.15 * top < value <= 0.85 * top]
            if len(near_top) > 2 and sum(between) < sum(near_top) / 2:
                return top
    return None
