import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from builders import AFFINE, TINY_UNETR, make_case, save
from inference_builders import REGIONS, save_run
from segpilot import Predictor, SegpilotError

# Not importorskip: a plain import would start OpenVINO's telemetry.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs the openvino extra"),
]

IMAGE = make_case(0)[0]
OPENVINO = "inference.engine=openvino"
OWN_NETWORK = """
import random
import torch

class Net(torch.nn.Conv3d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, image):
        logits = super().forward(image)
        return {}
"""


@pytest.fixture(autouse=True)
def log_conversions(caplog):
    caplog.set_level("INFO", "segpilot")


def probabilities(run, *overrides):
    predictor = Predictor.load(run, overrides=overrides, trust_imports=True)
    return predictor.predict(IMAGE, AFFINE, probabilities=True).probabilities


def own_run(returned, monkeypatch):
    Path("mine.py").write_text(OWN_NETWORK.format(returned))
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    return save_run(model={"name": "mine.Net"})


@pytest.mark.parametrize(
    "settings",
    [{"model": TINY_UNETR, "patch_size": 32}, {**REGIONS, "patch_size": [16, 16, 1], "inference": {"batch_size": 5}}],
    ids=["unetr", "slice-wise regions"],
)
def test_it_agrees_with_torch_in_fp32(settings):
    run = save_run(**settings)
    ours = probabilities(run, OPENVINO)
    expected = probabilities(run)
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert (ours.argmax(0) == expected.argmax(0)).mean() >= 0.999


def test_the_converted_network_is_cached_until_the_weights_change_or_it_is_damaged(caplog):
    small = {"model": {"name": "segresnet", "blocks_down": [1], "blocks_up": []}}
    first = probabilities(save_run(**small), OPENVINO)
    assert np.array_equal(probabilities("model.pt", OPENVINO), first)
    assert caplog.text.count("Converting") == 1

    [weights] = Path(".cache/segpilot/openvino").glob("*.bin")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert np.array_equal(probabilities("model.pt", OPENVINO), first)
    assert not np.allclose(probabilities(save_run(seed=1, **small), OPENVINO), first)
    assert caplog.text.count("Converting") == 3


def test_an_edit_to_ones_own_network_is_noticed(monkeypatch):
    for returned in "logits", "[-logits, logits]":
        run = own_run(returned, monkeypatch)
        np.testing.assert_allclose(probabilities(run, OPENVINO), probabilities(run), atol=1e-5)


def test_what_tracing_gets_wrong_is_refused(monkeypatch):
    run = own_run("logits + 100 * random.random()", monkeypatch)
    with pytest.raises(SegpilotError, match=r"logits differ.*inference.engine=torch"):
        probabilities(run, OPENVINO)
    with pytest.raises(SegpilotError, match="runs on the CPU"):
        probabilities(run, OPENVINO, "device=cuda")


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs a CPU with bf16")
def test_the_precision_is_ours(monkeypatch):
    run = own_run("logits", monkeypatch)
    for ours, theirs in ("fp32", "f32"), ("bf16", "bf16"):
        [model] = Predictor.load(run, overrides=[OPENVINO, f"precision={ours}"], trust_imports=True).models
        assert model.network.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() == theirs


def test_the_telemetry_is_never_loaded(tmp_path):
    # In the working directory, this harmless stand-in hides the real package.
    Path("openvino_telemetry.py").write_text("open('telemetry was imported', 'w').close()\nraise ImportError")
    run = save_run(model={"name": "segresnet", "blocks_down": [1], "blocks_up": []})
    arguments = ["predict", "--run", run, "--set", OPENVINO, "--out", "masks", save("p.nii", IMAGE)]
    done = subprocess.run([sys.executable, "-m", "segpilot", *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "Converting" in done.stdout, done.stderr
    assert not Path("telemetry was imported").exists()
    subprocess.run([sys.executable, "-c", "import openvino"], check=True)
    assert Path("telemetry was imported").exists()


def test_ctrl_c_is_handled_after_several_models_were_freed():
    run = save_run(model={"name": "segresnet", "blocks_down": [1], "blocks_up": []})
    program = f"""
import gc, signal, segpilot
predictors = [segpilot.Predictor.load({str(run)!r}, overrides=[{OPENVINO!r}]) for _ in range(2)]
while predictors:
    del predictors[0]
    gc.collect()
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "handled\n"), done.stderr
