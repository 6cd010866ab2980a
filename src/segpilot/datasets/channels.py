"""Which file is which channel: the names that a sequence goes by, and the order of a case's files."""

import re

from segpilot.datasets.names import folded

SEQUENCES = {  # each with its other names, written without separators
    "t1": ("t1n", "t1w", "t1native", "t1pre", "t1weighted"),
    "t1ce": ("t1c", "t1gd", "t1gad", "t1post", "t1contrast", "t1wce", "t1wc", "t1wgd", "cet1", "cet1w"),
    "t2": ("t2w", "t2weighted"),
    "flair": ("t2f", "t2flair", "flairw"),
    "pd": ("pdw",),
    "dwi": (),
    "adc": (),
    "ct": (),
    "pet": ("pt", "suv"),
}


def channel_key(name: str) -> str:
    """Equal for all names of one sequence.

    Example:
        channel_key("t1c") == channel_key("T1-Gd") == "t1ce"
    """
    key = re.sub(r"[\s_.+\-]", "", folded(name))
    for sequence, other_names in SEQUENCES.items():
        if key in other_names:
            return sequence
    return key


def is_sequence(name: str) -> bool:
    """Whether this is a name of a known MRI sequence or modality."""
    return channel_key(name) in SEQUENCES
