"""A network's scores for a whole preprocessed scan."""

import itertools
import logging
from collections.abc import Sequence

import torch
from monai.inferers import sliding_window_inference

from segpilot.config import Config
from segpilot.config.resolver import resolve
from segpilot.modeling.devices import Runtime, is_out_of_memory

log = logging.getLogger(__name__)


@torch.no_grad()
def stitched_scores(
    network: torch.nn.Module, image: torch.Tensor, config: Config, runtime: Runtime, mirror: Sequence[int] = ()
) -> torch.Tensor:
    """Logits as (class, x, y, z), averaged over every combination of flips along the `mirror` axes."""
    flips = [[axis + 2 for axis in axes] for n in range(len(mirror)) for axes in itertools.combinations(mirror, n + 1)]

    def logits(windows: torch.Tensor) -> torch.Tensor:
        with runtime.autocast():
            output = network(windows)
        return (output if isinstance(output, torch.Tensor) else output[0]).float()

    def mirrored(windows: torch.Tensor) -> torch.Tensor:
        total = sum((logits(windows.flip(dims)).flip(dims) for dims in flips), logits(windows))
        return total / (len(flips) + 1) if flips else total

    def stitch_on(device: torch.device) -> torch.Tensor:
        return sliding_window_inference(
            image[None].to(device),
            **resolve(config).sliding_window,
            sw_batch_size=config.inference.batch_size,
            predictor=mirrored,
            overlap=config.inference.overlap,
            mode="gaussian",
            sw_device=runtime.device,
        )[0]

    if runtime.device.type != "cpu":
        try:
            return stitch_on(runtime.device)
        except RuntimeError as error:
            if not is_out_of_memory(error.__cause__ or error):
                raise
        log.warning("The scores don't fit on %s, and are stitched on the CPU, which is slower.", runtime.device)
    return stitch_on(torch.device("cpu"))
