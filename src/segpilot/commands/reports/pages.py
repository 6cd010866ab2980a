"""What the HTML pages share: the templates, which escape all text, and plots inside the page."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from segpilot.commands.reports.pictures import css_colour
from segpilot.files import write_text
from segpilot.formats.colours import colour
from segpilot.text import counted, listed

BLUE = "#4878a8"
LONGEST_NAME = 28  # characters, beside a plot
MOST_DOTS = 5000  # beyond them, a plot's dots become a bitmap within the SVG, which a browser opens quickly
_SVG_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "segpilot"}  # real text, and no random ids

Plots = dict[str, Figure]  # by title


def _figure(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def _amount(value: float | None) -> str:
    """A volume or a count of any size, to three digits at least."""
    if value is None:
        return "-"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def _svg(figure: Figure) -> str:
    """The `src` of an HTML image."""
    file = io.BytesIO()
    # A name may have letters that matplotlib's font lacks. The browser has them.
    with warnings.catch_warnings(action="ignore"), matplotlib.rc_context(_SVG_SETTINGS):
        figure.savefig(file, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("segpilot", "commands"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters.update(colour=css_colour, figure=_figure, amount=_amount, svg=_svg, counted=counted, listed=listed)


def write_page(path: Path, template: str, **content: Any) -> None:
    """Fill a template, such as "audit/page.html", with `content`, and write it to `path`."""
    write_text(path, _TEMPLATES.get_template(template).render(content))


@contextmanager
def plot(plots: Plots, title: str, rows: int = 0) -> Iterator[Axes]:
    """Axes with room for `rows` named rows. Afterwards `plots[title]` is the figure, for the `figures` macro."""
    height = max(3.0, 0.19 * rows + 0.8)
    figure = Figure(figsize=(5.8, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    if sum(len(np.asarray(dots.get_offsets())) for dots in axes.collections) > MOST_DOTS:
        for dots in axes.collections:
            dots.set_rasterized(True)
    plots[title] = figure


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows 1, 2 ... from the top. `names` starts with the background, which gets no row."""
    labels = [plot_label(name) for name in names[1:]]
    axes.set_yticks(range(1, len(names)), labels, parse_math=False, fontsize=9)
    axes.set_ylim(len(names) - 0.5, 0.5)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.tick_params(labeltop=len(names) > 30)  # a tall plot's lower axis is off the screen


def plot_label(name: str) -> str:
    """A name that fits beside a plot, without the control characters that an SVG can't hold."""
    if len(name) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME // 2]}…{name[-LONGEST_NAME // 2 :]}"
    return "".join(letter if letter.isprintable() else "?" for letter in name)


def plot_colour(number: int) -> tuple[float, ...]:
    """A class's colour for matplotlib. It is a little darker, to stand out from white."""
    return tuple(part / 300 for part in colour(number))
