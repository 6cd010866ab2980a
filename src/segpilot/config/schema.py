"""Every config key, with its type and default. docs/config.md explains them."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from segpilot.config.values import (
    AcceptedCodes,
    CaseNames,
    ClassNames,
    ClassRefs,
    Count,
    LabelSource,
    LabelTarget,
    Lower,
    OneOrMany,
    Orientation,
    PathText,
    Pattern,
    Positive,
    RegularExpression,
    Share,
    Size,
    Spacing,
    Text,
    Texts,
    Windows,
)
from segpilot.files import default_cache

MAX_CLASSES = 4096
DEFAULT_STEPS = 25_000
SCHEDULES = ("constant", "cosine", "poly")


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
    """`model: dynunet` is short for `model: {name: dynunet}`, and a missing name means the default."""

    def complete(value: Any) -> Any:
        if isinstance(value, str):
            return {"name": value}
        if default and isinstance(value, dict):
            return {"name": default, **value}
        return value

    return BeforeValidator(complete)


def _unquoted_numbers(value: Any) -> Any:
    """An optimiser's arguments have no types here that would turn "0.001" into a number."""
    if not isinstance(value, dict):
        return value
    arguments = dict(value)
    for name, argument in value.items():
        if isinstance(argument, str) and re.fullmatch(r"\d*\.?\d+([eE][-+]?\d+)?", argument):
            arguments[name] = float(argument)
    return arguments


def _schedule(value: Any) -> Any:
    """One of our own schedules by its name, or a scheduler as a Component."""
    if isinstance(value, dict) and value.keys() == {"name"}:
        value = value["name"]
    if isinstance(value, str) and value.lower() in SCHEDULES:
        return value.lower()
    if isinstance(value, str):
        return Component(name=value)
    if isinstance(value, Component) or (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return Component.model_validate(_unquoted_numbers(value))
    raise ValueError(f"expected {', '.join(SCHEDULES)}, or a scheduler such as {{name: StepLR, step_size: 1000}}")


def _counts_background(count: int) -> int:
    if count < 2:
        raise ValueError("background counts as a class, so one structure makes num_classes: 2")
    return count


Components = list[Annotated[Component, _named()]]


class Data(Section):
    root: PathText
    modality: Annotated[Texts, Field(min_length=1)]
    cases: PathText | None = None
    datalist: PathText | None = None
    images: Annotated[list[Pattern], OneOrMany] | None = None
    labels: Pattern | None = None
    fold: Annotated[Annotated[int, Field(ge=0)] | Literal["all"], Lower] | None = None
    folds: Annotated[int, Field(ge=2)] = 5
    group: RegularExpression | None = None
    exclude: Texts = []
    columns: Texts = []
    unlabelled: PathText | None = None
    drafts: PathText | None = None
    stacks: bool | None = None

    def is_ct(self, channel: int) -> bool:
        return channel < len(self.modality) and self.modality[channel].upper() == "CT"


class Labels(Section):
    map: dict[LabelSource, LabelTarget] = {}
    others: LabelTarget | None = None
    ignore: int | None = None
    structures: Texts | None = None
    overlap: Annotated[Literal["inner", "later"], Lower] = "inner"
    within: dict[Text, Texts] = {}
    missing: dict[Text, Annotated[Literal["unannotated", "absent"], Lower]] = {}
    use_image_header: CaseNames = []
    resample: CaseNames = []
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    annotated: dict[Text, ClassRefs] = {}


class Preprocess(Section):
    orientation: Orientation = "RAS"
    reference_channel: Annotated[int, Field(ge=0)] | None = None
    spacing: Spacing | None = None
    window: Windows | None = None
    crop_foreground: bool = True
    replace_non_finite: float | None = None
    suv: bool = True
    repair: bool = True
    before: Components = []
    extra: Components = []

    def window_of(self, channel: int) -> tuple[float, float] | None:
        if not self.window:
            return None
        return self.window[min(channel, len(self.window) - 1)]  # one window serves all channels


class Train(Section):
    steps: Count | None = None
    max_minutes: Positive | None = None
    val_every: Count = 500
    batch_size: Count = 4
    unlabelled_batch_size: Count | None = None
    accumulate: Count = 1
    case_weights: Text | None = None
    weights: PathText | None = None
    freeze: Texts = []
    schedule: Annotated[str | Component, BeforeValidator(_schedule)] = "constant"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0
    clip_grad_norm: Positive | None = None
    foreground_share: Share = 0.5
    balance_classes: bool = False
    patch_placement: Annotated[Literal["centred", "anywhere"], Lower] = "centred"
    interpolate_logits: list[Annotated[int, Field(ge=0, le=2)]] = []
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    patience: Count | None = None
    save_every_minutes: Positive = 5.0
    compile: bool = False
    fused_attention: bool = True
    short_axis_first: bool = False
    cache_on_device: bool = False
    loader_threads: Count | None = None


class Inference(Section):
    window_size: Size | None = None
    overlap: Annotated[float, Field(ge=0, lt=1)] = 0.5
    blending: Annotated[Literal["gaussian", "constant"], Lower] = "gaussian"
    batch_size: Count = 4
    mirror: bool = False
    keep_pieces: dict[Text, Count] = {}
    min_component_ml: dict[Text, Positive] = {}
    choose_postprocessing: bool = False
    engine: Annotated[Literal["torch", "openvino"], Lower] = "torch"


class Evaluation(Section):
    tolerance_mm: Positive = 2.0
    metrics: Texts = []


class Preflight(Section):
    accept: AcceptedCodes = {}


class Config(Section):
    num_classes: Annotated[int, Field(le=MAX_CLASSES), AfterValidator(_counts_background)]
    class_names: ClassNames | None = None
    regions: dict[Text, ClassRefs] = {}
    train_on: Annotated[Literal["classes", "regions"], Lower] = "classes"
    data: Data
    labels: Labels = Labels()
    preprocess: Preprocess = Preprocess()
    patch_size: Size = (96, 96, 96)
    augment: Components = []
    batch_augment: Components = []
    model: Annotated[Component, _named("unetr")] = Component(name="unetr")
    loss: Annotated[Component, _named("BalancedDiceCELoss")] = Component(name="BalancedDiceCELoss")
    optimizer: Annotated[Component, _named("AdamW"), BeforeValidator(_unquoted_numbers)] = Component(name="AdamW")
    trainer: Annotated[Component, _named()] | None = None
    predictor: Annotated[Component, _named()] | None = None
    train: Train = Train()
    callbacks: Components = []
    inference: Inference = Inference()
    evaluation: Evaluation = Evaluation()
    preflight: Preflight = Preflight()
    run_dir: PathText = "runs/segpilot"
    cache_dir: PathText = Field(default_factory=default_cache)
    device: Annotated[str, StringConstraints(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Lower] = "auto"
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], Lower] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @property
    def names(self) -> list[str]:
        """A name for each class, background first."""
        if self.class_names:
            return self.class_names
        return ["background", *(f"class {number}" for number in range(1, self.num_classes))]

    def plain(self, only_given: bool = False) -> dict[str, Any]:
        """Nothing but dicts, lists and scalars, as YAML files and checkpoints hold it.

        With `only_given`, the keys that were left to their defaults are left out.
        """
        content = self.model_dump(mode="json", exclude_unset=only_given)
        if "map" in content.get("labels", {}):
            content["labels"]["map"] = dict(self.labels.map)  # JSON would make text of the numbers
        return content
