"""Scans to masks. Reading the next scan and writing the last mask overlap the network's work."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from segpilot.config.resolver import class_ids, mirrored_axes
from segpilot.datasets.cases import Case
from segpilot.errors import ConfigError, SegpilotError
from segpilot.formats.nifti import write_nifti
from segpilot.formats.volume import Volume
from segpilot.inference.inputs import check_input
from segpilot.inference.models import Model
from segpilot.inference.postprocessing import keep_largest_components
from segpilot.inference.scan_grid import to_scan_grid
from segpilot.inference.sliding_window import stitched_scores
from segpilot.parallel import prefetch
from segpilot.progress import Progress, silent
from segpilot.reports.colours import write_colour_tables
from segpilot.transforms.preprocessing import Data, preprocess
from segpilot.volumes.labels import as_mask

log = logging.getLogger(__name__)


def predict(
    models: Sequence[Model],
    cases: Sequence[Case],
    out: Path,
    progress: Progress = silent,
    *,
    overwrite: bool = False,
    probabilities: bool = False,
    checked: bool = False,
) -> list[str]:
    """Write out/<case>.nii.gz for each case, and return the names of those that failed."""
    first, failed = models[0], []
    largest = class_ids(first.config, "inference.largest_component", first.config.inference.largest_component)
    sources = {image.resolve() for case in cases for image in case.images}

    def prepare(case: Case) -> list[Data] | SegpilotError:
        try:
            for path in _outputs(out, case)[: 1 + probabilities]:
                if path.resolve() in sources:
                    raise SegpilotError(f"{path} is an input, and is never written to. Choose another --out.")
                if path.exists() and not overwrite:
                    raise SegpilotError(f"{path} exists. Add --overwrite, or choose another --out.")
            if not checked:
                check_input(case, first)
            settings = {model.config.preprocess.model_dump_json(): model.config for model in models}
            done = {key: preprocess(Case(case.name, case.images), config) for key, config in settings.items()}
            return [done[model.config.preprocess.model_dump_json()] for model in models]
        except ConfigError:
            raise
        except SegpilotError as error:
            return error

    def write(case: Case, classes: np.ndarray, maps: np.ndarray | None, scan: Volume) -> None:
        keep_largest_components(classes, largest)
        mask_path, maps_path = _outputs(out, case)
        if maps is not None:
            write_nifti(maps_path, maps, scan.grid, scan.nifti_header)
        write_nifti(mask_path, as_mask(classes, first.source_values), scan.grid, scan.nifti_header)

    with ThreadPoolExecutor(1) as writer:
        writing: Future[None] = writer.submit(lambda: None)
        for number, (case, prepared) in enumerate(zip(cases, prefetch(prepare, cases, 1), strict=True)):
            progress("Predicting", number / len(cases), case.name)
            try:
                if isinstance(prepared, SegpilotError):
                    raise prepared
                classes, maps = _segment(models, prepared, probabilities)
            except SegpilotError as error:
                log.error("%s: %s", case.name, error)
                failed.append(case.name)
                continue
            writing.result()
            writing = writer.submit(write, case, classes, maps, prepared[0]["scan"])
        writing.result()
    if len(failed) < len(cases):
        write_colour_tables(out, first.config.names, first.source_values)
    progress("Predicting", 1, f"{len(cases) - len(failed)} of {len(cases)}")
    return failed


def _outputs(out: Path, case: Case) -> list[Path]:
    return [out / f"{case.name}.nii.gz", out / "probabilities" / f"{case.name}.nii.gz"]


def _segment(
    models: Sequence[Model], prepared: list[Data], probabilities: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    with models[0].runtime.explaining_failures():
        results = []
        for model, data in zip(models, prepared, strict=True):
            mirror = mirrored_axes(model.config) if model.config.inference.mirror else []
            scores = stitched_scores(model.network, data["image"], model.config, model.runtime, mirror)
            if not scores[0].isfinite().all():
                raise SegpilotError("the network's scores are not finite. Try --set precision=fp32.")
            results.append((scores, data["resampling"]))
        shape = (*prepared[0]["scan"].grid.shape, models[0].config.num_classes)
        maps = np.empty(shape, np.float32) if probabilities else None
        return to_scan_grid(results, maps), maps
