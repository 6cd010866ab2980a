"""Predicted masks on their scans as one self-contained page, the least confident first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from segpilot.commands.reports.pages import write_page
from segpilot.commands.reports.pictures import PIXELS, Layer, Picture, ShownScan, box_around, busiest_voxel, draw
from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.errors import DataError
from segpilot.evaluation.scoring import read_own_mask
from segpilot.formats.label_map import LabelMap
from segpilot.formats.readers import open_label_file
from segpilot.parallel import in_parallel
from segpilot.progress import Progress, silent

if TYPE_CHECKING:
    from segpilot.inference.confidence import CaseSummary

FULL_SIZE = 100  # scans. The others' pictures are half as wide, so that a page of thousands still opens


@dataclass(frozen=True)
class DrawnPrediction:
    summary: "CaseSummary"
    mask: Path
    picture: Picture | str  # or why there is none


def write_predictions_page(
    path: Path,
    cases: Sequence[Case],
    masks: Mapping[str, Path],
    summaries: Mapping[str, "CaseSummary"],
    config: Config,
    failed: Mapping[str, str] | None = None,
    progress: Progress = silent,
    corrected: Sequence[str] = (),
) -> None:
    """Draw the masks as they are now. The mappings are by the case's name; `failed` says why one has no mask."""
    predicted = [case for case in cases if case.name in masks]
    predicted.sort(key=lambda case: summaries[case.name].rank)

    def entry(rank: int) -> DrawnPrediction:
        case = predicted[rank]
        picture = _draw_mask(case, masks[case.name], config, PIXELS if rank < FULL_SIZE else PIXELS // 2)
        return DrawnPrediction(summaries[case.name], masks[case.name], picture)

    entries = in_parallel("Drawing", entry, range(len(predicted)), progress)
    write_page(path, "predict/page.html", entries=entries, failed=failed or {}, corrected=corrected, config=config)


def _draw_mask(case: Case, mask: Path, config: Config, pixels: int) -> Picture | str:
    try:
        scan = ShownScan.read(case, config)
        if scan.is_time_series:
            classes = LabelMap.of(config).apply(open_label_file(mask, None).read()[..., 0], mask)
        else:
            classes = read_own_mask(Case(case.name, case.images, mask), config, scan.grid)
    except DataError as error:
        return error.cause
    box = None if scan.grid.is_flat else box_around(classes > 0, scan.grid)
    return draw(scan, busiest_voxel(classes), [Layer("", classes)], config.names, box=box, pixels=pixels)
