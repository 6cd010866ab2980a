"""One colour a class, in our pictures and in the tables that viewers load."""

import colorsys
import re
from collections.abc import Sequence
from pathlib import Path

from segpilot.files import write_text


def colour(number: int) -> tuple[int, int, int]:
    hue = (number - 1) * 0.618034 % 1  # the golden angle keeps neighbours apart
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.85 if number % 3 else 0.55, 1.0 if number else 0.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def write_colour_tables(folder: Path, names: Sequence[str], values: Sequence[int]) -> None:
    """For 3D Slicer and for ITK-SNAP. Neither takes a negative value."""
    slicer, snap = (
        ["# Color table file: value name R G B A"],
        ['# ITK-SNAP labels: value R G B A visible mesh "name"'],
    )
    for value, number in sorted((value, number) for number, value in enumerate(values) if value >= 0):
        rgb, shown, words = (" ".join(map(str, colour(number))), int(number > 0), re.split(r'[\s"]+', names[number]))
        slicer.append(f"{value} {'_'.join(words)} {rgb} {255 * shown}")
        snap.append(f'{value} {rgb} {shown} {shown} {shown} "{" ".join(words)}"')
    write_text(folder / "colours_slicer.ctbl", "\n".join(slicer) + "\n")
    write_text(folder / "colours_itksnap.txt", "\n".join(snap) + "\n")
