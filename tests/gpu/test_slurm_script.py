"""scripts/train.sbatch with the real torchrun, and stand-ins for srun, scontrol and the training."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from builders import REPOSITORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")

# Like the real one, it passes signals on to its task and returns the task's status.
SRUN = """#!/bin/bash
echo "srun $*" >> events
while [[ $1 == --* ]]; do shift; done
echo $$ > step
exec "$@"
"""
SCONTROL = """#!/bin/bash
if [ "$1 $2" = "show hostnames" ]; then echo localhost; else echo "scontrol $*" >> events; fi
"""
TORCHRUN = f"""#!/bin/bash
exec "{sys.executable}" -m torch.distributed.run "$@"
"""
TRAINING = """
import signal, sys, time

def tell(event):
    with open("events", "a") as events:
        events.write(event + "\\n")

def save(number, frame):
    time.sleep(0.5)
    tell("saved")
    sys.exit(75)

signal.signal(signal.SIGUSR1, save)
signal.signal(signal.SIGTERM, save if sys.argv[-1] == "long run" else signal.SIG_IGN)
tell(f"started {sys.argv[1:]}")
if sys.argv[-1] == "long run":
    time.sleep(60)
sys.exit(2 if sys.argv[-1] == "faulty run" else 0)
"""


def submit(config):
    for name, text in {"bin/srun": SRUN, "bin/scontrol": SCONTROL, "bin/torchrun": TORCHRUN}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    Path("scripts").mkdir()
    Path("scripts/train.py").write_text(TRAINING)
    Path("events").touch()
    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]
    job = {
        "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}",
        "MASTER_PORT": str(port),
        "SLURM_JOB_ID": "4711",
        "SLURM_JOB_NODELIST": "localhost",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_CPUS_PER_TASK": "6",
    }
    return subprocess.Popen(["bash", REPOSITORY / "scripts/train.sbatch", "--config", config], env=os.environ | job)


def events():
    return Path("events").read_text().splitlines()


def wait_until_both_workers_run(job):
    while len(events()) < 3:
        assert job.poll() is None
        time.sleep(0.05)


def test_a_finished_run_ends_the_job():
    assert submit("short run").wait(120) == 0
    srun, *workers = events()
    assert "--cpus-per-task=6" in srun
    assert workers == ["started ['--resume', '--config', 'short run']"] * 2


def test_a_failed_run_fails_the_job_and_is_not_requeued():
    assert submit("faulty run").wait(120) == 1
    assert "scontrol requeue 4711" not in events()


def test_at_the_time_limit_every_worker_saves_before_the_job_is_requeued():
    job = submit("long run")
    wait_until_both_workers_run(job)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(120) == 75
    assert events()[3:] == ["saved", "saved", "scontrol requeue 4711"]


def test_a_cancelled_job_saves_and_is_not_requeued():
    job = submit("long run")
    wait_until_both_workers_run(job)
    job.terminate()
    os.kill(int(Path("step").read_text()), signal.SIGTERM)
    assert job.wait(120) == 1
    assert events()[3:] == ["saved", "saved"]
