"""Every config key, with its type and default. docs/config.md explains them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from segpilot.config import codes
from segpilot.text import did_you_mean

MAX_CLASSES = 4096
DEFAULT_STEPS = 25_000
VALUE_RANGE = re.compile(r"(-?\d+)\s*\.\.\s*(-?\d+)")


def _one_or_many(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _one_or_three(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) != 3:
        raise ValueError(f"needs three numbers, one an axis, but has {len(value)}")
    return value if isinstance(value, list | tuple) else [value] * 3


def _windows(value: Any) -> Any:
    nested = isinstance(value, list) and any(item is None or isinstance(item, list | tuple) for item in value)
    return value if nested else [value]


def _ascending(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] >= window[1]:
        raise ValueError("a window is [lowest, highest]")
    return window


def _background_counts(count: int) -> int:
    if count < 2:
        raise ValueError("background counts as a class, so one structure makes num_classes: 2")
    return count


def _names_in_order(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    names = {"0": "background"} | {str(number): name for number, name in value.items()}
    if set(names) != {str(number) for number in range(len(names))}:
        raise ValueError("name the classes 0, 1, 2 ... without gaps")
    return [names[str(number)] for number in range(len(names))]


def _map_key(key: Any) -> int | str:
    if isinstance(key, bool | float) or key is None:
        raise ValueError(f"{key} is not a whole number, a range such as '128..255', or a name")
    if (span := VALUE_RANGE.fullmatch(str(key))) and int(span[1]) > int(span[2]):
        raise ValueError(f"the range {key} is empty; write the lower value first")
    return int(key) if re.fullmatch(r"-?\d+", str(key)) else key


def _class_or_ignore(value: Any) -> Any:
    if value != "ignore" and (type(value) is not int or value < 0):
        raise ValueError(f"expected a class, counted from 0, or the word ignore, not {value!r}")
    return value


def _accepted(value: Any) -> dict[str, Any]:
    """[code, {code: [cases]}] and {code: all} come to the same."""
    accepted: dict[str, Any] = {}
    for entry in _one_or_many(value):
        accepted |= entry if isinstance(entry, dict) else {str(entry): "all"}
    for code in accepted:
        if code in codes.FATAL:
            raise ValueError(f"{code} would crash training; cure it, or list the cases in data.exclude")
        if code not in codes.ACCEPTABLE:
            raise ValueError(f"{code} is no finding's code.{did_you_mean(code, codes.ACCEPTABLE)}")
    return accepted


def _pattern_with_case(pattern: str) -> str:
    if "{case}" not in pattern:
        raise ValueError("the pattern needs {case} in it, as in '{case}/{case}_t1.nii.gz'")
    return pattern


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from error
    return pattern


def _quoted_numbers(value: Any) -> Any:
    """An optimiser's arguments have no types here that would turn "0.001" into a number."""
    number = re.compile(r"\d*\.?\d+([eE][-+]?\d+)?")
    if not isinstance(value, dict):
        return value
    return {key: float(v) if isinstance(v, str) and number.fullmatch(v) else v for key, v in value.items()}


def _default_cache() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "segpilot").expanduser())


Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_one_or_many)]
PathText = Annotated[Text, AfterValidator(lambda text: os.path.expanduser(text.replace("\\", "/")))]
Pattern = Annotated[PathText, AfterValidator(_pattern_with_case)]
CaseNames = Annotated[list[Text], BeforeValidator(lambda v: ["all"] if v is True else _one_or_many(v))]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Window = Annotated[tuple[float, float], AfterValidator(_ascending)]
Target = Annotated[int | Literal["ignore"], BeforeValidator(_class_or_ignore), Lower]
ClassRefs = Annotated[list[int | str], BeforeValidator(_one_or_many)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Component(Section):
    """A class, by name or import path, and its own arguments."""

    model_config = ConfigDict(extra="allow")
    name: Text

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def _named(default: str | None = None) -> BeforeValidator:
    def complete(value: Any) -> Any:
        if isinstance(value, str):
            return {"name": value}
        return {"name": default, **value} if default and isinstance(value, dict) else value

    return BeforeValidator(complete)


Transforms = list[Annotated[Component, _named()]]


class Data(Section):
    root: PathText
    modality: Annotated[Texts, Field(min_length=1)]
    datalist: PathText | None = None
    images: Annotated[list[Pattern], BeforeValidator(_one_or_many)] | None = None
    labels: Pattern | None = None
    fold: Annotated[Annotated[int, Field(ge=0)] | Literal["all"], Lower] | None = None
    folds: Annotated[int, Field(ge=2)] = 5
    group: Annotated[Text, AfterValidator(_regular_expression)] | None = None
    exclude: Texts = []


class Labels(Section):
    map: dict[Annotated[int | str, BeforeValidator(_map_key)], Target] = {}
    others: Target | None = None
    ignore: int | None = None
    structures: Texts | None = None
    use_image_header: CaseNames = []
    resample: CaseNames = []
    annotated: dict[Text, ClassRefs] = {}


class Preprocess(Section):
    orientation: Annotated[
        Literal["RAS", "slices-last"], BeforeValidator(lambda v: "RAS" if v == "ras" else v), Lower
    ] = "RAS"
    spacing: Annotated[tuple[Positive, Positive, Positive], BeforeValidator(_one_or_three)] | None = None
    window: Annotated[list[Window | None], BeforeValidator(_windows)] | None = None
    crop_foreground: bool = True
    replace_non_finite: float | None = None
    extra: Transforms = []

    def window_of(self, channel: int) -> tuple[float, float] | None:
        return self.window[min(channel, len(self.window) - 1)] if self.window else None


class Train(Section):
    steps: Count | None = None
    max_minutes: Positive | None = None
    val_every: Count = 500
    batch_size: Count = 4
    accumulate: Count = 1
    weights: PathText | None = None
    schedule: Annotated[Literal["constant", "cosine"], Lower] = "constant"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0
    clip_grad_norm: Positive | None = None
    foreground_share: Share = 0.5
    balance_classes: bool = False
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    patience: Count | None = None
    save_every_minutes: Positive = 5.0
    compile: bool = False
    fused_attention: bool = True
    cache_on_device: bool = False
    loader_threads: Count | None = None


class Inference(Section):
    overlap: Annotated[float, Field(ge=0, lt=1)] = 0.5
    batch_size: Count = 4
    mirror: bool = False
    largest_component: ClassRefs = []
    keep_pieces: dict[Text, Count] = {}
    choose_postprocessing: bool = False
    engine: Annotated[Literal["torch", "openvino"], Lower] = "torch"


class Evaluation(Section):
    tolerance_mm: Positive = 2.0
    metrics: Texts = []


class Preflight(Section):
    accept: Annotated[dict[str, CaseNames], BeforeValidator(_accepted)] = {}


class Config(Section):
    num_classes: Annotated[int, Field(le=MAX_CLASSES), AfterValidator(_background_counts)]
    class_names: Annotated[list[Text], BeforeValidator(_names_in_order)] | None = None
    regions: dict[Text, ClassRefs] = {}
    train_on: Annotated[Literal["classes", "regions"], Lower] = "classes"
    data: Data
    labels: Labels = Labels()
    preprocess: Preprocess = Preprocess()
    patch_size: Annotated[tuple[Count, Count, Count], BeforeValidator(_one_or_three)] = (96, 96, 96)
    augment: Transforms = []
    batch_augment: Transforms = []
    model: Annotated[Component, _named("unetr")] = Component(name="unetr")
    loss: Annotated[Component, _named("DiceCELoss")] = Component(name="DiceCELoss")
    optimizer: Annotated[Component, _named("AdamW"), BeforeValidator(_quoted_numbers)] = Component(name="AdamW")
    train: Train = Train()
    callbacks: Transforms = []
    inference: Inference = Inference()
    evaluation: Evaluation = Evaluation()
    preflight: Preflight = Preflight()
    run_dir: PathText = "runs/segpilot"
    cache_dir: PathText = Field(default_factory=_default_cache)
    device: Annotated[str, StringConstraints(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Lower] = "auto"
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], Lower] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @property
    def names(self) -> list[str]:
        return self.class_names or ["background", *(f"class {n}" for n in range(1, self.num_classes))]

    def plain(self) -> dict[str, Any]:
        """Nothing but dicts, lists and scalars, as YAML files and checkpoints hold it."""
        content = self.model_dump(mode="json")
        content["labels"]["map"] = dict(self.labels.map)  # JSON would make text of the numbers
        return content
