import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.transforms import AsDiscrete

from builders import TINY_UNETR, write_config
from segpilot.config import load_config
from segpilot.config.schema import Train
from segpilot.errors import ConfigError, SegpilotError
from segpilot.evaluation.metrics import dice
from segpilot.modeling import devices, post
from segpilot.modeling.checkpoints import read_checkpoint, write_checkpoint
from segpilot.modeling.loss import build_loss
from segpilot.modeling.networks import build_network
from segpilot.modeling.optimizer import schedule
from segpilot.modeling.weights import load_exactly, load_to_fine_tune

NAMES = ["background", "liver", "spleen"]
RANDOM = torch.Generator().manual_seed(0)
LOGITS, LABEL = torch.randn(2, 3, 6, 6, 6, generator=RANDOM), torch.randint(3, (2, 1, 6, 6, 6), generator=RANDOM)


def configured(**changes):
    return load_config(write_config(**{"model": TINY_UNETR, "class_names": NAMES} | changes))


def test_the_loss_equals_monais():
    monais = DiceCELoss(to_onehot_y=True, softmax=True)(LOGITS, LABEL)
    assert build_loss(configured())(LOGITS, LABEL) == monais
    assert build_loss(configured(labels={"ignore": 255}))(LOGITS, LABEL) == pytest.approx(monais)
    assert build_loss(configured())(torch.stack([LOGITS] * 3, 1), LABEL) == pytest.approx(monais)
    weighted = DiceCELoss(to_onehot_y=True, softmax=True, weight=torch.tensor([1.0, 1, 5]))(LOGITS, LABEL)
    assert build_loss(configured(loss={"weight": {"Spleen": 5}}))(LOGITS, LABEL) == weighted


@pytest.mark.parametrize("loss", [{}, {"weight": [1, 2, 3]}, {"name": "DiceLoss"}, {"name": "CrossEntropyLoss"}])
def test_ignored_voxels_count_as_if_they_were_not_there(loss):
    logits, label = LOGITS.clone().requires_grad_(), LABEL.clone()
    label[:, :, 2:] = -1
    value = build_loss(configured(loss=loss, labels={"ignore": 255}))(logits, label)
    value.backward()
    torch.testing.assert_close(value, build_loss(configured(loss=loss))(LOGITS[:, :, :2], LABEL[:, :, :2]))
    assert not logits.grad[:, :, 2:].any() and logits.grad[:, :, :2].all()


def test_a_wholly_ignored_patch_has_no_loss():
    assert build_loss(configured(labels={"ignore": 255}))(LOGITS, LABEL * 0 - 1) == 0


@pytest.mark.parametrize("name", ["DiceFocalLoss", "FocalLoss", "TverskyLoss", "own_parts.Loss"])
def test_other_losses_are_given_what_they_need(name):
    loss, right = build_loss(configured(loss={"name": name})), 40 * AsDiscrete(to_onehot=3, dim=1)(LABEL) - 20
    assert loss(right, LABEL) < 0.01 < loss(LOGITS, LABEL)


def test_the_loss_rejects_another_class_count():
    with pytest.raises(ConfigError, match="num_classes is 3"):
        build_loss(configured())(LOGITS[:, :2], LABEL)
    with pytest.raises(ConfigError, match="Did you mean spleen"):
        build_loss(configured(loss={"weight": {"splen": 2}}))


def test_validation_dice_equals_the_plain_route(monkeypatch):
    monkeypatch.setattr(post, "_CHUNK", 100)
    counts = post.PostTransforms(configured()).overlap(LOGITS[0], LABEL[0]).tolist()
    plain = AsDiscrete(argmax=True, to_onehot=3)(LOGITS[0]), AsDiscrete(to_onehot=3)(LABEL[0])
    expected = DiceMetric(include_background=False)([plain[0]], [plain[1]])[0]
    assert [dice(*row) for row in counts] == pytest.approx(expected.tolist())


def test_the_schedule():
    cosine = Train(schedule="cosine", warmup=0.2)
    assert [schedule(cosine, done) for done in (0, 0.1, 0.2, 0.6, 1)] == pytest.approx([0, 0.5, 1, 0.5, 0])
    assert schedule(Train(), 0.9) == 1


def test_fused_attention_changes_no_result():
    fused, plain = (build_network(configured(train={"fused_attention": on})) for on in (True, False))
    plain.load_state_dict(fused.state_dict())
    assert fused.vit.blocks[0].attn.use_flash_attention and not plain.vit.blocks[0].attn.use_flash_attention
    image = torch.rand(1, 1, 16, 16, 16)
    torch.testing.assert_close(fused(image), plain(image), atol=1e-4, rtol=1e-4)


def test_bf16_gradients_are_right_on_maps_shorter_than_the_kernel():
    convolution = build_network(configured()).decoder5.conv_block.conv1.conv
    features, gradients = torch.randn(2, 64, 2, 8, 8, generator=RANDOM), []
    for precision in "fp32", "bf16":
        with devices.Runtime(torch.device("cpu"), precision).autocast():
            output = convolution(features)
        gradients += torch.autograd.grad(output.float().square().sum(), convolution.weight)
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("wrapper", [None, "state_dict"])
def test_foreign_weights_load_however_they_are_wrapped(prefix, wrapper):
    config = configured()
    source, target = build_network(config), build_network(config)
    weights = {prefix + name: tensor for name, tensor in source.state_dict().items()}
    torch.save({wrapper: weights, "best_acc": np.float64(0.8)} if wrapper else weights, "w.pt")
    load_exactly(target, read_checkpoint("w.pt"), config)
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_exactly_the_published_unetrs_differences_are_harmless():
    config = configured()
    network = build_network(config)
    weights = {name: tensor for name, tensor in network.state_dict().items() if "norm_cross_attn" not in name}
    assert len(network.state_dict()) - len(weights) == 24
    unused = ["encoder2.blocks.0.1", "encoder2.blocks.1.1", "encoder3.blocks.0.1"]
    weights |= dict.fromkeys(["vit.patch_embedding.cls_token", *(f"{b}.conv3.conv.weight" for b in unused)], LOGITS)
    torch.save(weights, "w.pt")
    load_exactly(network, read_checkpoint("w.pt"), config)
    for name in "encoder1.layer.conv3.conv.weight", "vit.norm.bias":
        torch.save({key: value for key, value in weights.items() if key != name} | {"other": LOGITS}, "w.pt")
        with pytest.raises(ConfigError, match=f"lacks {name}; it has no place for other"):
            load_exactly(network, read_checkpoint("w.pt"), config)


def test_fine_tuning_keeps_rows_by_name_and_renews_what_no_longer_fits(caplog):
    caplog.set_level(logging.INFO, "segpilot")
    old = build_network(configured()).state_dict()
    write_checkpoint(Path("w.pt"), {"config": configured().plain(), "step": 1, "state_dict": old})
    names = ["background", "spleen", "tumour", "liver"]
    config = configured(num_classes=4, class_names=names, patch_size=32, data={"modality": ["CT", "PET"]})
    network = build_network(config)
    load_to_fine_tune(network, read_checkpoint("w.pt"), config)
    assert network.out.conv.conv.weight[[0, 3, 1]].equal(old["out.conv.conv.weight"])
    assert network.vit.blocks[3].attn.qkv.weight.equal(old["vit.blocks.3.attn.qkv.weight"])
    assert "keeps the rows of background, spleen and liver" in caplog.text
    assert "Starting afresh: vit.patch_embedding.position_embeddings" in caplog.text
    other = configured(model={"name": "segresnet"})
    with pytest.raises(ConfigError, match="only 0%"):
        load_to_fine_tune(build_network(other), read_checkpoint("w.pt"), other)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_a_checkpoints_code_never_runs():
    torch.save({"state_dict": Touches()}, "w.pt")
    with pytest.raises(SegpilotError, match="could run code"):
        read_checkpoint("w.pt")
    assert not Path("unpickled").exists()
    Path("w.pt").write_bytes(Path("w.pt").read_bytes()[:200])
    with pytest.raises(SegpilotError, match="damaged"):
        read_checkpoint("w.pt")
