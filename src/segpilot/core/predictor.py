"""From a scan to its mask: preprocessing, the sliding window, the way back to the scan's grid, and the argmax.

Read "The plain path" below. Any edit there takes effect, and so does overriding one of its methods in a subclass.
While that path is unchanged, inference/streaming.py computes the same result for a large scan with less memory.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.inferers import sliding_window_inference

from segpilot import components
from segpilot.config import Config
from segpilot.config.resolver import window_size
from segpilot.core.models import Model, load_model
from segpilot.core.preprocessing import Preprocessed, preprocess_case
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import reference_of
from segpilot.errors import explaining_file_errors
from segpilot.formats.grid import Resampling
from segpilot.formats.volume import Volume
from segpilot.inference import streaming
from segpilot.inference.confidence import ConfidenceTally, voxel_ml
from segpilot.inference.ensemble import check_ensemble
from segpilot.inference.prediction import (
    Prediction,
    PreparedScan,
    Scan,
    as_paths,
    background_maps,
    check_size,
    inspect_scan,
    open_scan,
    time_frames,
)
from segpilot.inference.scan_grid import Block
from segpilot.inference.sliding_window import network_logits, refuse_not_finite
from segpilot.runtime.interpolation import Neighbours
from segpilot.runtime.postprocessing import Removed, postprocess
from segpilot.user_errors import explaining

log = logging.getLogger(__name__)


class Predictor:
    """One trained model, or an ensemble, that is loaded once and then segments any number of scans.

    For a method of your own, subclass it and name it in the config: `predictor: {name: my_parts.Mine, steps: 10}`.

    Args:
        models: Their probabilities are averaged. They must agree on the classes and the channels, but each has its
            own preprocessing. The first model's config gives the post-processing.

    Example:
        predictor = Predictor.load("runs/mine")
        predictor.predict("scan.nii.gz").save("mask.nii.gz")
        labels = predictor.predict(array, affine=affine).labels
    """

    def __init__(self, models: Sequence[Model]) -> None:
        check_ensemble(models)
        self.models = list(models)
        self.config = models[0].config
        self.head = models[0].head
        self.runtime = models[0].runtime

    # The plain path

    def preprocess(self, case: Case, volumes: list[Volume], config: Config) -> Preprocessed:
        """Reorient, resample, crop and normalise the scan, with the same chain as in training."""
        return preprocess_case(case, config, volumes)

    def adapt(self, model: Model, image: torch.Tensor) -> torch.nn.Module:
        """The network to use for this preprocessed image. Override this for test-time adaptation."""
        return model.network

    @torch.no_grad()
    def plain_logits(self, model: Model, scan: Preprocessed, tally: ConfidenceTally | None) -> torch.Tensor:
        """One model's logits for the whole scan, on the scan's own grid, as (class, x, y, z)."""
        logits = self.sliding_window(model, scan.image)
        refuse_not_finite(logits)
        if tally is not None:
            tally.add_logits(logits, self.head)  # for the prediction's confidence
        return self.to_scan_grid(logits, scan.resampling)

    def sliding_window(self, model: Model, image: torch.Tensor) -> torch.Tensor:
        """From a preprocessed image of (channel, x, y, z) to logits of (class, x, y, z) on the same grid."""
        settings = model.config.inference
        logits = sliding_window_inference(
            image[None].to(model.runtime.device),
            roi_size=window_size(model.config),
            sw_batch_size=settings.batch_size,
            predictor=partial(self.window_logits, model),
            overlap=settings.overlap,
            mode=settings.blending,
        )
        return logits[0]

    def window_logits(self, model: Model, windows: torch.Tensor) -> torch.Tensor:
        """The logits of a batch of windows. With `inference.mirror`, they are the mean over all flips."""
        run = partial(network_logits, model.network, model.config, model.runtime)
        logits = run(windows)
        dims = [axis + 2 for axis in model.mirror_axes]
        flips = [flip for count in range(len(dims)) for flip in itertools.combinations(dims, count + 1)]
        if not flips:
            return logits
        total = logits.clone()  # a network may return its input, which must not change
        for flip in flips:
            total += run(windows.flip(flip)).flip(flip)
        return total.div_(len(flips) + 1)

    def to_scan_grid(self, logits: torch.Tensor, resampling: Resampling) -> torch.Tensor:
        """Undo the resampling, the reorientation and the crop. Interpolating logits, not classes, smooths borders."""
        for dim, axis in enumerate(resampling.axes, start=1):
            positions = (np.arange(*axis.kept) - axis.first) / axis.step  # of the scan's voxels, on the network's grid
            logits = Neighbours.of(positions, axis.size, logits.device).interpolate(logits, dim)
        logits = logits.movedim([1, 2, 3], [axis.source + 1 for axis in resampling.axes])

        background = self.head.background_logits().to(logits.device)
        whole = background.reshape(-1, 1, 1, 1).repeat(1, *resampling.source.shape)
        crop = [slice(*axis.kept) for axis in sorted(resampling.axes, key=lambda axis: axis.source)]
        whole[:, *crop] = logits
        return whole

    def decode(self, logits: list[torch.Tensor]) -> torch.Tensor:
        """Each voxel's class, from each model's logits."""
        if len(logits) == 1:
            return self.head.decode(logits[0])  # the argmax
        return self.head.classes(self.mean_probabilities(logits))

    def mean_probabilities(self, logits: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack([self.head.probabilities(each) for each in logits]).mean(0)

    def postprocess(self, classes: np.ndarray, scan: PreparedScan) -> list[Removed]:
        """Clean up the mask in place, on the scan's grid. Returns what was removed."""
        return postprocess(classes, voxel_ml(scan.volume.grid), self.config)

    # Loading and predicting

    @classmethod
    @explaining_file_errors()
    def load(
        cls,
        *runs: str | Path | Sequence[str | Path],
        overrides: Sequence[str] = (),
        config: str | Path | Config | None = None,
        trust_imports: bool = False,
    ) -> "Predictor":
        """Load one run, or several to average. The result has the class that the run's `predictor` names.

        Args:
            runs: Each is a run's folder, which stands for its last.pt, or a checkpoint. A list of them will do too.
            overrides: Changes to the stored config, such as ["inference.mirror=true"].
            config: Describes checkpoints that segpilot didn't write.
            trust_imports: Lets a checkpoint import the network, the preprocessing and the predictor that it names.
        """
        paths = [path for run in runs for path in as_paths(run, "run")]
        return build_predictor([load_model(path, config, overrides, trust_imports) for path in paths], cls)

    @explaining_file_errors()
    def predict(
        self,
        scan: Scan,
        affine: Any = None,
        probabilities: bool = False,
        check: bool = True,
        max_voxels: int | None = None,
    ) -> Prediction:
        """Segment one scan.

        Args:
            scan: A file, a DICOM series' folder, a list with one file for each channel, or an array. An array is
                (x, y, z) or (channel, x, y, z), in the scan's own units, such as Hounsfield units.
            affine: For an array, the 4 x 4 matrix from its voxel indices to RAS millimetres.
            probabilities: Keep each class's probability too, which takes 4 bytes a voxel and class.
            check: Refuse a faulty scan, and warn of one that is unlike the training data.
            max_voxels: Refuse a larger scan by its header, before its voxels are read.
        """
        return self.segment(self.prepare(scan, affine, check, max_voxels), probabilities)

    def prepare(
        self, scan: Scan, affine: Any = None, check: bool = True, max_voxels: int | None = None
    ) -> PreparedScan:
        """The first half of `predict`: read, check and preprocess. A thread can do it while the network works."""
        case, volumes = open_scan(scan, affine, self.models[0])
        check_size(volumes, self.models, max_voxels)
        frames = []
        for number, channels in enumerate(time_frames(volumes, self.config)):
            frame = self._prepare(case, list(channels), check)
            frames.append(replace(frame, name=f"{case.name} frame {number}"))
        if frames:
            prepared = PreparedScan.of_frames(case.name, reference_of(volumes), frames)
        else:
            prepared = self._prepare(case, volumes, check)
        for warning in prepared.warnings:
            log.warning("%s", warning)
        return prepared

    def _prepare(self, case: Case, volumes: list[Volume], check: bool) -> PreparedScan:
        warnings, provenance = inspect_scan(case, volumes, self.models, check)
        inputs = []
        by_settings: dict[str, Preprocessed] = {}  # folds share their preprocessing
        for model in self.models:
            settings = model.config.preprocess.model_dump_json()
            if settings not in by_settings:
                by_settings[settings] = self.preprocess(case, volumes, model.config)
            inputs.append(by_settings[settings])
        return PreparedScan(case.name, reference_of(volumes), case.images, inputs, warnings, provenance)

    def segment(self, scan: PreparedScan, probabilities: bool = False) -> Prediction:
        """The second half of `predict`: the sliding window, the way back to the scan's grid, and post-processing."""
        if scan.frames:
            return Prediction.of_frames(scan, [self.segment(frame, probabilities) for frame in scan.frames])
        shape = scan.volume.grid.shape
        classes = np.zeros(shape, np.int16, order="F")  # streaming skips the blocks that are surely background
        maps = background_maps(shape, self.config.num_classes) if probabilities else None
        tally = ConfidenceTally(self.config.num_classes)
        is_ensemble = len(self.models) > 1  # its confidence is how well the members agree
        stream = streaming.is_large(scan.inputs, self.head.channels) and streaming.can_replace(self)

        with self.runtime.active(), self.runtime.explaining_failures(), explaining("predictor", "prediction failed"):
            for block in self._blocks(scan, stream, None if is_ensemble else tally, only_foreground=not probabilities):
                classes[block.index] = self.decode(block.logits).cpu().numpy()
                if maps is not None:
                    maps[block.index] = self._class_probabilities(block)
                if is_ensemble:
                    tally.add_members([self.head.decode(logits) for logits in block.logits])
            removed = self.postprocess(classes, scan)
        return Prediction.of_scan(scan, self.models[0], classes, maps, tally, removed)

    def each_probability_block(self, scan: PreparedScan, receive: Callable[[tuple, np.ndarray], None]) -> None:
        """Hand over the class probabilities on the scan's grid block by block, without ever holding them all.

        Args:
            scan: The result of `prepare`.
            receive: Is called with an index into any array whose last axes are the scan's x, y and z, and with the
                probabilities there, as (class, x, y, z). Voxels outside all blocks are background.
        """
        with self.runtime.active(), self.runtime.explaining_failures():
            for block in self._blocks(scan, streaming.can_replace(self), tally=None, only_foreground=False):
                receive(block.index, self._class_probabilities(block))

    def _blocks(
        self, scan: PreparedScan, stream: bool, tally: ConfidenceTally | None, only_foreground: bool
    ) -> Iterator[Block]:
        """The models' logits on the scan's grid: in many small blocks if `stream`, and else as one whole block."""
        pairs = zip(self.models, scan.inputs, strict=True)
        models = [replace(model, network=self.adapt(model, each.image)) for model, each in pairs]
        if stream:
            yield from streaming.logit_blocks(self, models, scan.inputs, tally, only_foreground)
        else:
            pairs = zip(models, scan.inputs, strict=True)
            yield Block((...,), [self.plain_logits(model, each, tally) for model, each in pairs])

    def _class_probabilities(self, block: Block) -> np.ndarray:
        return self.head.class_probabilities(self.mean_probabilities(block.logits)).cpu().numpy()


def build_predictor(models: Sequence[Model], asked_for: type[Predictor] = Predictor) -> Predictor:
    """Build the config's `predictor`. If the caller asks for another subclass, as in Mine.load(run), that wins."""
    named = models[0].config.predictor if models else None
    if named is None:
        return asked_for(models)
    factory = components.find_subclass("predictor.name", named.name, Predictor)
    if not issubclass(factory, asked_for):
        return asked_for(models)
    return components.build("predictor", factory, named.arguments, {}, models)
