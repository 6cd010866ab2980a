"""What the HTML pages share: the templates, which escape all text, and plots inside the page."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from segpilot.files import write_text
from segpilot.reports.colours import colour

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("segpilot.reports"), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.filters["colour"] = lambda number: "#{:02x}{:02x}{:02x}".format(*colour(number))
_TEMPLATES.filters["figure"] = lambda value, digits=3: "-" if value is None else f"{value:,.{digits}f}"


def write_page(path: Path, template: str, **content: Any) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(content))


@contextmanager
def plot(plots: dict[str, str], title: str, rows: int = 0) -> Iterator[Axes]:
    """Axes to draw on. Afterwards `plots[title]` is the picture."""
    figure = Figure(figsize=(5.2, max(3.0, 0.19 * rows + 0.8)), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # a name may have letters that the font lacks
        figure.savefig(file, format="png", dpi=130)
    plots[title] = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows 1, 2 ... with the foreground classes."""
    axes.set_yticks(range(1, len(names)), [name[:28] for name in names[1:]], parse_math=False, fontsize=8)
    axes.set_ylim(len(names) - 0.5, 0.5)


def plot_colour(number: int) -> tuple[float, ...]:
    return tuple(part / 300 for part in colour(number))  # a little darker, to stand out from white
