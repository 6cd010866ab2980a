"""Findings about image values."""

from collections import Counter

import numpy as np

from segpilot.preflight.findings import Culprit, Cure, Finding, Findings
from segpilot.preflight.rules import rule
from segpilot.preflight.scan.facts import CaseFacts, ChannelFacts, share_between
from segpilot.preflight.survey import Survey
from segpilot.text import counted, listed


@rule("image-channels", fatal=True, scope="image")
def channel_count(survey: Survey) -> Findings:
    expected = len(survey.config.data.modality)
    wrong = [(case, len(facts.channels)) for case, facts in survey.imaged if len(facts.channels) != expected]
    if wrong:
        culprits = [survey.culprit(case, case.images[0], counted(count, "channel")) for case, count in wrong]
        summary = f"{counted(len(wrong), 'image')}: not the {counted(expected, 'channel')} that data.modality names."
        count, cases = Counter(count for _, count in wrong).most_common(1)[0]
        modality = survey.dataset.modality or []
        modality = modality if len(modality) == count else [survey.config.data.modality[0]] * count
        cures = [Cure("the network should see every channel", {"data": {"modality": modality}})]
        advice = "Every case needs the same channels. With one file a channel, data.images chooses among them."
        yield Finding("image-channels", "error", summary, culprits, advice, cures * (cases == len(survey.imaged)))


@rule("image-constant", scope="image")
def constant_images(survey: Survey) -> Findings:
    culprits = [
        survey.culprit(case, channel.file, f"every voxel is {channel.lowest:g}")
        for case, facts in survey.imaged
        for channel in facts.channels
        if channel.lowest == channel.highest
    ]
    if culprits:
        advice = "The conversion probably failed. Export the scan again, or list the case in data.exclude."
        yield Finding("image-constant", "error", f"{counted(len(culprits), 'image')}: blank.", culprits, advice)


def _why_not_hounsfield(channel: ChannelFacts) -> str | None:
    span = f"its values run from {channel.lowest:g} to {channel.highest:g}"
    if channel.lowest == channel.highest:
        return None
    if channel.highest - channel.lowest < 50:
        return f"{span}: already normalised"
    if channel.lowest >= 0 and channel.highest <= 255:
        return f"{span}: 8-bit"
    no_air = share_between(channel.quantiles, -1100, -300) == 0
    if channel.lowest >= 0 or (no_air and share_between(channel.quantiles, 850, 1200) >= 0.15):
        return f"{span}, without air at -1000: it lacks its intercept, or is no CT"
    return None


def _not_hounsfield(survey: Survey, facts: CaseFacts) -> list[tuple[str, str]]:
    declared = zip(facts.channels, survey.config.data.modality, strict=False)
    return [(c.file, why) for c, modality in declared if modality.upper() == "CT" and (why := _why_not_hounsfield(c))]


@rule("not-hounsfield", scope="image")
def hounsfield_units(survey: Survey) -> Findings:
    culprits = [
        survey.culprit(case, file, why) for case, facts in survey.imaged for file, why in _not_hounsfield(survey, facts)
    ]
    if culprits:
        summary = f"{counted(len(culprits), 'image')}: declared as CT, but not in Hounsfield units."
        advice = "Convert from the original scans again, with the rescale slope and intercept applied.\n"
        advice += "If all are meant to be so, give data.modality another name than CT, and drop the window."
        yield Finding("not-hounsfield", "error", summary, culprits, advice)


@rule("window-mismatch", scope="recipe")
def window(survey: Survey) -> Findings:
    windows = [survey.config.preprocess.window_of(index) for index in range(len(survey.config.data.modality))]
    for index, limits in enumerate(windows):
        if limits and survey.numbering_holds and (culprits := _flattened(survey, index, limits)):
            summary = f"preprocess.window is {limits[0]:g} to {limits[1]:g}, which flattens nearly all labelled voxels."
            others = [list(other) if other and n != index else None for n, other in enumerate(windows)]
            fix = {"preprocess": {"window": others if any(others) else None}}
            cures = [Cure("each scan should be z-scored, as is usual for MRI", fix)]
            advice = "For CT, choose a window that spans the labelled voxels."
            yield Finding("window-mismatch", "error", summary, culprits, advice, cures)


def _flattened(survey: Survey, index: int, limits: tuple[float, float]) -> list[Culprit]:
    """If the window misses the data set's labels, every case that it misses; else only scans that it blanks."""
    inside, voxels, missed, blanked = [], [], [], []
    for case, facts in survey.imaged:
        entries = [e for number, found in survey.classes(facts).items() for e in found if number and e.intensities]
        if not entries or index >= len(facts.channels) or _not_hounsfield(survey, facts):
            continue
        counts, channel = [entry.voxels for entry in entries], facts.channels[index]
        quantiles = [entry.intensities[index] for entry in entries]
        inside.append(np.average([share_between(own, *limits) for own in quantiles], weights=counts))
        voxels.append(sum(counts))
        if inside[-1] < 0.05 and channel.lowest < channel.highest:
            span = f"{min(own[1] for own in quantiles):.4g} to {max(own[-2] for own in quantiles):.4g}"
            missed.append(survey.culprit(case, channel.file, f"labelled voxels lie at {span}"))
            if share_between(channel.quantiles, *limits) < 0.05:
                blanked.append(missed[-1])
    return missed if missed and np.average(inside, weights=voxels) < 0.05 else blanked


@rule("image-channels")
def channel_order(survey: Survey) -> Findings:
    declared, own = survey.config.data.modality, survey.dataset.modality or []
    ours, theirs = ([name.upper() for name in names] for names in (declared, own))
    if ours != theirs and sorted(ours) == sorted(theirs):
        summary = f"data.modality is {listed(declared)}, but the data set's channels come as {listed(own)}."
        cures = [Cure("the data set is right", {"data": {"modality": own}})]
        yield Finding("image-channels", "warning", summary, [], "", cures)
    elif len(survey.dataset.channels) == len(declared) > 1:
        pairs = (
            f"{name} from the {words} files" for name, words in zip(declared, survey.dataset.channels, strict=True)
        )
        yield Finding("image-channels", "note", f"The channels are {listed(pairs)}.")
