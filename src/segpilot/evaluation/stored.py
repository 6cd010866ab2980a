"""Reads scores back from a run's metrics.json, or from the JSON of `evaluate`."""

import json
import logging
import math
from collections import Counter
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from segpilot.errors import ConfigError
from segpilot.evaluation.scores import METRICS, VOLUMES, Scores
from segpilot.files import read_text

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
MAX_VALUE = 1e100  # sums of larger ones could overflow
_CURE = "`segpilot train --resume` writes a run's scores again, and `segpilot evaluate --json` any others."


def read_scores_file(path: Path) -> Scores:
    """The scores that `Scores.as_json` or release 0.1 wrote. The means are taken anew from the cases."""
    try:
        content = json.loads(read_text(path, MAX_BYTES), parse_float=_number)
        scores = _from_json(content)
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"])
        raise ConfigError(f"{path} is damaged at {place}: {first['msg']}. {_CURE}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} does not hold segpilot's scores: {error}. {_CURE}") from error

    stored_mean = content.get("mean_dice")
    if isinstance(stored_mean, float) and not math.isclose(stored_mean, scores.mean_dice or 0):
        log.warning("%s was edited: its mean_dice is not that of its cases. The cases' scores are used.", path)
    return scores


def _number(text: str) -> float:
    if abs(float(text)) > MAX_VALUE:
        raise ValueError(f"{text} is no score")
    return float(text)


def _from_json(content: Any) -> Scores:
    if not isinstance(content, dict) or not content.get("cases"):
        raise ValueError("it lists no cases")
    if content.get("format", 1) != 1:
        raise ValueError(f"its format is {content['format']!r}, and this release reads format 1")
    content.setdefault("surface_dice_by", "voxels")  # release 0.1 didn't say
    adapter = TypeAdapter(Scores)
    outline = adapter.validate_python(content)  # from here on, the content is known to have the right shape
    _check_cases_agree(outline)

    for case in content["cases"]:
        for entry in case["classes"] + case["regions"]:
            for key in (*METRICS, *VOLUMES, *outline.own_metrics):
                if key not in entry:
                    raise ValueError(f"the case {case['name']} has no {key} for {entry['name']}")
            entry["own"] = {metric: entry[metric] for metric in outline.own_metrics}
    return adapter.validate_python(content)


def _check_cases_agree(scores: Scores) -> None:
    first = scores.cases[0]
    if not first.classes or any(structure.id is None for structure in first.classes):
        raise ValueError(f"the case {first.name} lacks its classes or their ids")
    for case in scores.cases:
        if case.structure_names != first.structure_names:
            raise ValueError(f"the cases {first.name} and {case.name} have different classes or regions")
    name, count = Counter(case.name for case in scores.cases).most_common(1)[0]
    if count > 1:
        raise ValueError(f"it lists the case {name} more than once")
