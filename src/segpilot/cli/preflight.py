"""segpilot preflight"""

import os
from argparse import Namespace
from pathlib import Path

from segpilot.cli.terminal import Terminal
from segpilot.config import Config, load_config
from segpilot.config.loading import config_files, parse_override
from segpilot.config.yaml_text import Entry, commented
from segpilot.errors import ConfigError
from segpilot.files import write_json, write_text
from segpilot.preflight.fixes import fix_entries, flattened
from segpilot.preflight.run import Report, check, check_folder

DEFAULT_CONFIG = Path("configs/btcv.yaml")
_FIX_HEADER = "# Cures from `segpilot preflight --write-fix`. Check what each assumes.\n"


def run(arguments: Namespace, terminal: Terminal) -> int:
    if arguments.folder and arguments.config:
        raise ConfigError("Give a folder or --config, not both. --set data.root=DIR moves a config to a folder.")
    if arguments.folder:
        source, report = (None, check_folder(arguments.folder, arguments.num_classes, terminal.progress, arguments.set))
        config, changed = report.config, ["num_classes", "data.root", "data.modality"]
    elif arguments.num_classes is not None:
        raise ConfigError("--num-classes goes with a folder. With a config, use --set num_classes=N.")
    else:
        source, changed = arguments.config or DEFAULT_CONFIG, []
        config = load_config(source, arguments.set)
        report = check(config, terminal.progress)
    show(report, terminal)
    inputs = {
        path.resolve() for path in (*(config_files(source) if source else ()), report.survey.dataset.datalist) if path
    }
    for path in filter(None, (arguments.json, arguments.html, arguments.write_fix)):
        if path.resolve() in inputs:
            raise ConfigError(f"{path} is an input, and is never written to. Choose another name.")
    if arguments.json:
        write_json(arguments.json, report.as_json())
    if arguments.html:
        from segpilot.reports.preflight_page import write_preflight_page  # matplotlib is slow to import

        write_preflight_page(report, arguments.html, terminal.progress)
        terminal.say(f"Wrote {arguments.html}")
    if arguments.write_fix:
        changed += [".".join(map(str, parse_override(override)[0])) for override in arguments.set]
        _write_fix(arguments.write_fix, report, source, _settings(config, changed))
        terminal.say(
            f"Wrote {arguments.write_fix}, with cures for {sum(bool(f.fix) for f in report.findings)} findings"
        )
    return int(not report.ok or (arguments.strict and report.count("warning") > 0))


def show(report: Report, terminal: Terminal) -> None:
    terminal.say(f"{report.verdict} under {report.config.data.root}\n")
    for finding in report.findings:
        terminal.say(finding.message + "\n" * (finding.severity != "note"), finding.severity, finding.code)
    if report.survey.labelled:
        rows = report.survey.class_rows()
        shown = [(f"{number} {name}", *(f"{n:,}" for n in counts)) for number, (name, *counts) in enumerate(rows)]
        terminal.table(["class", "training cases", "validation cases", "voxels"], shown)


def _settings(config: Config, changed: list[str]) -> dict[str, Entry]:
    """What was checked, but stands in no config file."""
    return {
        key: Entry(value)
        for key, value in flattened(config.plain()).items()
        if any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in changed)
    }


def _write_fix(path: Path, report: Report, source: Path | None, settings: dict[str, Entry]) -> None:
    if path.exists() and not path.read_bytes().startswith(_FIX_HEADER.encode()) and path.stat().st_size:
        raise ConfigError(f"{path} exists, and --write-fix didn't write it. Choose another name.")
    extends = {"extends": Entry(os.path.relpath(source.resolve(), path.resolve().parent))} if source else {}
    write_text(path, _FIX_HEADER + commented(extends | settings | fix_entries(report.findings)))
