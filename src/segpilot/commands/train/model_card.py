"""A model card in Markdown, from a run's own record. It names no case and no path, so it can be passed on."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from segpilot.config import Config
from segpilot.config.schema import Component
from segpilot.datasets.drafts import is_in_drafts
from segpilot.errors import SegpilotError
from segpilot.evaluation.runs import read_scores_file, stored_cases
from segpilot.evaluation.scores import Scores, describe_intervals
from segpilot.files import write_text
from segpilot.formats.checkpoint import Record, read_record
from segpilot.formats.grid import format_shape
from segpilot.guard import is_our_report
from segpilot.preflight.fingerprint import Fingerprint
from segpilot.text import counted, listed

FILE_NAME = "model_card.md"
_FIRST_LINE = "<!-- segpilot writes this card again. To keep edits of your own, delete this line. -->"
_MONAI = "Cardoso et al. (2022). MONAI: An open-source framework for deep learning in healthcare. arXiv:2211.02701."
_NETWORK_PAPERS = {
    "unetr": "Hatamizadeh et al. (2022). UNETR: Transformers for 3D medical image segmentation. arXiv:2103.10504.",
    "swinunetr": "Hatamizadeh et al. (2022). Swin UNETR: Swin transformers for semantic segmentation of brain tumors "
    "in MRI images. arXiv:2201.01266.",
    "dynunet": "Isensee et al. (2021). nnU-Net: a self-configuring method for deep learning-based biomedical image "
    "segmentation. Nature Methods 18, 203-211.",
    "segresnet": "Myronenko (2018). 3D MRI brain tumor segmentation using autoencoder regularization. "
    "arXiv:1810.11654.",
    "mednext": "Roy et al. (2023). MedNeXt: Transformer-driven scaling of ConvNets for medical image segmentation. "
    "arXiv:2303.09975.",
}


def write_model_card(run: Path, config: Config) -> None:
    path = run / FILE_NAME
    if not path.exists() or is_our_report(path):
        write_text(path, model_card(read_record(run), config))


def model_card(record: Record, config: Config) -> str:
    """The card of a checkpoint that predicts with `config`. Outside its run's folder, it has no data and no scores."""
    scores = _scores(record, config)
    data = _data(record, config)
    versions = _versions(record.path.parent)
    papers = [_MONAI, _NETWORK_PAPERS.get(config.model.name.lower()), "The source of the data, and who labelled it."]
    values = record.source_values or range(config.num_classes)
    sections = {
        "Data": data,
        "Classes": _table(["value in a mask", "class"], list(zip(values, config.names, strict=True))),
        "Recipe": _table(["step", "setting"], list(_recipe(record, config).items())),
        "Scores": _scores_table(scores)
        if scores
        else "No validation scores are recorded for these weights and settings.",
        "Limits": _bullets(_limits(record, scores)),
        "Methods": _methods(record, config, data, scores, versions),
        "What to cite": _bullets([paper for paper in papers if paper]),
    }
    title = f"{_FIRST_LINE}\n# Model card: {_plain(config.model.name)} for {_plain(listed(config.names[1:], 4))}\n"
    return "\n".join([title, *(f"## {heading}\n\n{text}\n" for heading, text in sections.items())])


def _scores(record: Record, config: Config) -> Scores | None:
    """The run's scores, if they cover all validation cases, with these weights, preprocessing and inference."""

    def way_to_a_mask(config: Config) -> list[object]:
        return [config.preprocess, config.predictor, config.inference.model_dump(exclude={"engine"})]

    with suppress(SegpilotError):
        scores = read_scores_file(record.path.with_name("metrics.json"))
        is_alike = way_to_a_mask(config) == way_to_a_mask(record.config())
        is_of_these_weights = record.path.name == "last.pt" and scores.step in (None, record.content["step"])
        if is_alike and is_of_these_weights and not scores.unscored:
            return scores
    return None


def _versions(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads((folder / "launches" / "from_step_0.json").read_bytes())["versions"])
    return {}


def _data(record: Record, config: Config) -> str:
    modality = _plain(listed(config.data.modality))
    stored = None
    with suppress(SegpilotError):
        stored = stored_cases(record.path, config)
    if stored is None:
        return f"The model takes {modality} scans. The record of its cases stayed in the run's folder."
    counts = {}
    for part in ("training", "validation"):
        cases = [case for case in stored.cases if case.part == part]
        counts[part] = counted(len(cases), "case")
        if any(case.patient for case in cases):
            counts[part] += f" of {counted(len({case.group for case in cases}), 'patient')}"
    held_out = f"Validation used a further {counts['validation']}." if stored.names("validation") else ""
    text = f"The model was trained on {counts['training']} ({modality}). {held_out or 'No case was held out.'}"
    labels = [case.label for case in stored.cases if case.part == "training" and case.label]
    if drafts := sum(is_in_drafts(label.parent, config.data) for label in labels):
        text += f" In {counted(drafts, 'training case')}, the label is a corrected draft from an earlier model."
    return text


def _recipe(record: Record, config: Config) -> dict[str, str]:
    preprocess, inference = config.preprocess, config.inference
    scaling = []
    for channel, modality in enumerate(config.data.modality):
        window = preprocess.window_of(channel)
        scaling.append(f"{modality} clipped to {window[0]:g} to {window[1]:g}" if window else f"{modality} z-scored")
    removal = [f"only the largest {counted(n, 'component')} of {name}" for name, n in inference.keep_pieces.items()]
    removal += [f"no stray component of {name} under {ml:g} mL" for name, ml in inference.min_component_ml.items()]
    recipe = {
        "network": _component(config.model),
        "first weights": "pretrained" if config.train.weights or _was_withheld(record) else "random",
        "voxel size": f"{format_shape(preprocess.spacing)} mm" if preprocess.spacing else "each scan's own",
        "intensities": ", ".join(scaling),
        "further preprocessing": ", ".join(map(_component, [*preprocess.before, *preprocess.extra])),
        "patch": f"{format_shape(config.patch_size)} voxels",
        "augmentation": ", ".join(map(_component, [*config.augment, *config.batch_augment])) or "none",
        "loss": _component(config.loss) + " on interpolated logits" * bool(config.train.interpolate_logits),
        "optimiser": _component(config.optimizer),
        "schedule": _component(config.train.schedule),
        "length": f"{counted(record.content['step'], 'step')}, batch size {config.train.batch_size}",
        "seed": str(config.seed),
        "custom code": ", ".join(_component(each) for each in (config.trainer, config.predictor) if each),
        "inference": f"sliding windows with {inference.overlap:.0%} overlap{' and mirroring' * bool(inference.mirror)}",
        "post-processing": ", ".join(removal) or "none",
    }
    return {step: setting for step, setting in recipe.items() if setting}


def _was_withheld(record: Record) -> bool:
    """Whether the checkpoint withholds the path of pretrained weights."""
    return ["train", "weights"] in record.content.get("withheld", [])


def _component(component: Component | str) -> str:
    """Its name and arguments. Text that isn't a plain word might be a path, and is left out."""
    if isinstance(component, str):
        return component
    shown = []
    for name, value in component.arguments.items():
        if all(word.isidentifier() for word in re.findall(r'"(.*?)"', json.dumps(value, default=str))):
            shown.append(f"{name}={value}")
    return f"{component.name} ({', '.join(shown)})" if shown else component.name


def _scores_table(scores: Scores) -> str:
    dice, surface, hd95 = (scores.columns[metric] for metric in ("dice", "surface_dice", "hd95_mm"))
    header = ["structure", "mean Dice", "95% CI", "median Dice (quartiles)", surface.title, hd95.title, "missed"]
    rows = []
    for each in scores.structures:
        overlap = dice.text(each.dice), dice.span(each.intervals["dice"]), dice.quartiles(each.spreads["dice"])
        border = surface.text(each.surface_dice), hd95.text(each.hd95_mm)
        rows.append([each.name, *overlap, *border, f"{each.missed} of {each.cases}"])
    note = f"The tolerance of the surface Dice is {scores.tolerance}. {describe_intervals(scores.patients)}"
    return f"{_result(scores)}\n\n{_table(header, rows)}\n\n{note}"


def _result(scores: Scores) -> str:
    dice = scores.columns["dice"]
    interval = f" (95% CI {dice.span(scores.mean_dice_interval)})" if scores.mean_dice_interval else ""
    return (
        f"The mean Dice on {counted(len(scores.cases), 'validation case')} was {dice.text(scores.mean_dice)}{interval}."
    )


def _limits(record: Record, scores: Scores | None) -> list[str]:
    limits = ["The model is for research, and is not a medical device."]
    if scores:
        limits.append("The scores are of one seed, on cases from the same source as the training cases.")
        if scores.never_found:
            limits.append(f"The model never finds {_plain(listed(entry.name for entry in scores.never_found))}.")
    seen = Fingerprint.from_json(record.fingerprint or {})
    if seen.coarsest_spacing:
        least = format_shape([round(mm) for mm in seen.least_field_of_view])
        most = format_shape([round(mm) for mm in seen.most_field_of_view])
        limits.append(
            f"The training scans had voxels of up to {format_shape(seen.coarsest_spacing)} mm, and fields of view "
            f"from {least} to {most} mm. The model is untested beyond these."
        )
    return limits


def _methods(record: Record, config: Config, data: str, scores: Scores | None, versions: dict[str, str]) -> str:
    recipe = {step: _plain(setting) for step, setting in _recipe(record, config).items()}
    titles = {"segpilot": "segpilot", "monai": "MONAI", "torch": "PyTorch"}
    software = listed(f"{title} {versions.get(package, '')}".strip() for package, title in titles.items())
    augmentations = [each.name for each in (*config.augment, *config.batch_augment)]
    sentences = [
        f"We trained the network {_plain(config.model.name)} from {recipe['first weights']} weights, with {software}.",
        data,
        f"Scans were resampled to {recipe['voxel size']}." if config.preprocess.spacing else "",
        f"Intensities were normalised ({recipe['intensities']}).",
        f"Training took {counted(record.content['step'], 'step')} on batches of {config.train.batch_size} patches of "
        f"{recipe['patch']}, with the loss {recipe['loss']} and the optimiser {recipe['optimiser']}.",
        f"Patches were augmented with {_plain(listed(augmentations, 99))}." if augmentations else "",
        *(f"We used {step}: {recipe[step]}." for step in ("further preprocessing", "custom code") if step in recipe),
        f"Masks were predicted by {recipe['inference']}.",
        f"Post-processing kept {recipe['post-processing']}." if recipe["post-processing"] != "none" else "",
        f"The last checkpoint was scored on each scan's own grid. {_result(scores)}" if scores else "",
    ]
    return " ".join(filter(None, sentences))


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([_plain(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _plain(text: str) -> str:
    """A user's text, which Markdown shows as it is. An underscore within a word needs no escape."""
    return re.sub(r"[\\`*\[<|$~&]|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))
