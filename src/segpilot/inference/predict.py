"""Superseded by batch.py."""

from typing import Any

from segpilot.inference.batch import predict_cases
from segpilot.inference.predictor import Predictor


def predict(models: Any, cases: Any, out: Any, *progress: Any, **options: Any) -> list[str]:
    return list(predict_cases(Predictor(models), cases, out, *progress, check=False).failed)
