"""Cases from patterns such as '{case}/{case}_t1.nii.gz'."""

import re
from collections.abc import Sequence
from pathlib import Path

from segpilot.datasets.cases import Case, Dataset
from segpilot.datasets.names import folded, on_disk
from segpilot.formats.readers import READERS, ending, find_volumes


def matcher(pattern: str) -> re.Pattern[str]:
    """{case} and {structure} stand for a name, the same each time, and * for anything within one."""
    expression = re.escape(pattern.removeprefix("./").rstrip("/")).replace(r"\*", "[^/]*")
    for name in ("case", "structure"):
        field = re.escape(f"{{{name}}}")
        expression = expression.replace(field, f"(?P<{name}>[^/]+)", 1).replace(field, f"(?P={name})")
    return re.compile(expression, re.IGNORECASE)


def read_patterns(root: Path, images: Sequence[str], labels: str) -> Dataset:
    matchers = [matcher(pattern) for pattern in (labels, *images)]
    found: dict[str, dict[int | str, Path]] = {}  # by case, then by channel or structure
    names: dict[str, str] = {}
    unpaired = []
    for path in find_volumes(root):
        relative = path.relative_to(root).as_posix()
        hits = [(n, hit) for n, expression in enumerate(matchers, -1) if (hit := expression.fullmatch(relative))]
        if hits:  # the most exact pattern wins: a_seg.nii is the label of a, not the image of a_seg
            role, hit = min(hits, key=lambda entry: sum(map(len, entry[1].groups())))
            names.setdefault(folded(hit["case"]), hit["case"])
            files = found.setdefault(folded(hit["case"]), {})
            if files.setdefault(hit.groupdict().get("structure", role), path) != path:
                unpaired.append(path)
        elif any(m.fullmatch(relative.removesuffix(ending(path) or "") + end) for m in matchers for end in READERS):
            unpaired.append(path)  # it would fit, but for its ending
    cases = []
    for key, files in found.items():
        structures = {role: path for role, path in files.items() if isinstance(role, str)}
        if not (structures or -1 in files) or not any(channel in files for channel in range(len(images))):
            unpaired += files.values()
            continue
        channels = [files.get(n) or on_disk(root, p.replace("{case}", names[key])) for n, p in enumerate(images)]
        cases.append(Case(names[key], tuple(channels), files.get(-1), structures))
    return Dataset(cases, unpaired=unpaired)


def match_scans(paths: Sequence[Path], images: Sequence[str]) -> list[Case]:
    """Scans to predict, grouped by the file names of the channels' patterns."""
    tails = [pattern.rpartition("/")[2] for pattern in images]
    by_name = len(set(tails)) == len(tails)
    matchers = [re.compile(f"(?:^|.*/){matcher(p).pattern}", re.I) for p in (tails if by_name else images)]
    found: dict[tuple[Path | None, str], dict[int, Path]] = {}
    for path in paths:
        hits = [(n, hit) for n, m in enumerate(matchers) if (hit := m.fullmatch(path.absolute().as_posix()))]
        if hits:
            channel, hit = min(hits, key=lambda entry: sum(map(len, entry[1].groups())))
            name = hit.groupdict().get("case") or path.absolute().parent.name
            one_folder = len({pattern.rpartition("/")[0] for pattern in images}) == 1
            found.setdefault((path.parent if one_folder else None, name), {}).setdefault(channel, path)
    return [Case(name, tuple(files[n] for n in sorted(files))) for (_, name), files in found.items()]
