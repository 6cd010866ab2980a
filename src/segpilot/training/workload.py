"""How much work validation and prediction are, counted in training steps."""

import logging
import math
from collections.abc import Sequence

from segpilot.config import Config
from segpilot.config.resolver import planned_steps, window_size
from segpilot.inference.sliding_window import sliding_windows
from segpilot.training.cache import CachedCase

FORWARD_PASSES_IN_A_STEP = 3  # the backward pass costs about twice as much as the forward pass
FEW_VOXELS = 2**24  # a network predicts this many voxels in seconds, even on a CPU
SMOKE_TEST_STEPS = 100  # a run of this many steps or more is always scored in full

log = logging.getLogger(__name__)


def in_steps(config: Config, cases: Sequence[CachedCase]) -> float:
    """About how many training steps take as long as sliding the network over these cases."""
    voxels_in_a_step = config.train.batch_size * config.train.accumulate * math.prod(config.patch_size)
    return _window_voxels(config, cases) / (FORWARD_PASSES_IN_A_STEP * voxels_in_a_step)


def is_smoke_test(config: Config, cases: Sequence[CachedCase]) -> bool:
    """Whether the run is so short that predicting these cases would take longer than its training does."""
    is_short = planned_steps(config) < min(SMOKE_TEST_STEPS, in_steps(config, cases))
    return is_short and _window_voxels(config, cases) > FEW_VOXELS


def cases_to_validate(config: Config, cases: list[CachedCase], resume: bool) -> list[CachedCase]:
    """All validation cases, or only the first in a smoke test. They are also the cases of the final scores."""
    if resume or len(cases) < 2 or not is_smoke_test(config, cases):
        return cases
    log.warning(
        "This short run is a smoke test, so only one of its %d validation cases is scored. Add --resume to score all.",
        len(cases),
    )
    return cases[:1]


def _window_voxels(config: Config, cases: Sequence[CachedCase]) -> int:
    size = window_size(config)
    return math.prod(size) * sum(len(sliding_windows(case.shape, size, config.inference.overlap)) for case in cases)
