"""`make gpu-check DEVICE=cpu`"""

import os
import subprocess
import sys
from pathlib import Path

from builders import REPOSITORY


def gpu_check(*words, **environment):
    command = [sys.executable, REPOSITORY / "benchmarks/gpu_check.py", *words]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_every_part_runs_small_on_the_cpu():
    done = gpu_check("--device", "cpu", TORCH_COMPILE_DISABLE="1")  # compiling takes minutes
    assert done.returncode == 0, done.stdout + done.stderr
    table = Path("runs/gpu-check.md").read_text()
    assert table in done.stdout
    for words in "skipped", "Dice", "fp32 loop", "file to mask", "`augment`", "channels-last", "estimated", "compile":
        assert words in table
    assert table.count("ms with AdamW") == 2
    assert table.count("in fp16") == 4 and "not timed" not in table


def test_a_part_that_fails_stops_no_other():
    done = gpu_check("--device", "cpu", "--only", "tests", "layout", PYTEST_ADDOPTS="--no-such-flag")
    assert done.returncode == 1
    failed, *others = Path("runs/gpu-check.md").read_text().splitlines()[4:]
    assert "**failed**" in failed
    assert [("channels-last" in row, "failed" in row) for row in others] == [(True, False)] * 2
