import pytest
import torch
from monai.losses import DiceLoss
from monai.metrics import DiceMetric
from monai.transforms import Activations, AsDiscrete, Compose
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from modeling_builders import LABEL, LOGITS, configured
from segpilot.core.heads import Head, build_head
from segpilot.core.losses import build_loss
from segpilot.core.networks import build_network
from segpilot.errors import ConfigError
from segpilot.evaluation.metrics import dice

REGIONS = {"train_on": "regions", "regions": {"a whole": ["liver", "spleen"], "spleen": [2]}}
REGION_LOGITS = LOGITS[:, :2]
REGION_TARGET = torch.cat([LABEL > 0, LABEL == 2], dim=1).float()
PARTIAL = {"labels": {"annotated": {"site_a_*": ["liver"]}}}


def test_validation_dice_equals_the_plain_route(monkeypatch):
    monkeypatch.setattr("segpilot.core.heads._LOGITS_AT_A_TIME", 100)
    counts = build_head(configured()).overlap(LOGITS[0], LABEL[0]).tolist()
    prediction = AsDiscrete(argmax=True, to_onehot=3)(LOGITS[0])
    expected = DiceMetric(include_background=False)([prediction], [AsDiscrete(to_onehot=3)(LABEL[0])])[0]
    assert [dice(*row) for row in counts] == pytest.approx(expected.tolist())
    assert [row[1] for row in counts] == prediction[1:].sum((1, 2, 3)).tolist()


def plain_counts(prediction):
    truth = AsDiscrete(to_onehot=3)(LABEL[0])
    return torch.stack([mask[1:].sum((1, 2, 3)) for mask in (prediction * truth, prediction, truth)], dim=1).tolist()


@pytest.mark.parametrize("threshold", [0.2, 0.7, 1.1])  # a voxel gets several classes, at most one, or none
def test_an_edit_to_post_prediction_is_counted_on_every_voxel(threshold, monkeypatch):
    monkeypatch.setattr("segpilot.core.heads._LOGITS_AT_A_TIME", 10)
    head = build_head(configured())
    head.post_prediction = Compose([Activations(softmax=True), AsDiscrete(threshold=threshold)])
    assert head.overlap(LOGITS[0], LABEL[0]).tolist() == plain_counts(LOGITS[0].softmax(0) >= threshold)


def test_a_head_that_decodes_in_its_own_way_is_validated_in_that_way():
    class Eager(Head):
        def decode(self, logits):
            return logits[1:].argmax(0) + 1

    prediction = AsDiscrete(to_onehot=3)(LOGITS[0, 1:].argmax(0, keepdim=True) + 1)
    assert Eager(configured()).overlap(LOGITS[0], LABEL[0]).tolist() == plain_counts(prediction)


def test_ignored_voxels_are_not_counted():
    head = build_head(configured())
    label = LABEL[0].clone()
    label[:, 2:] = -1
    assert head.overlap(LOGITS[0], label).equal(head.overlap(LOGITS[0, :, :2], LABEL[0, :, :2]))


@pytest.mark.parametrize("settings", [{}, REGIONS, PARTIAL])
def test_logits_and_probabilities_decode_alike_and_cropped_voxels_are_background(settings):
    head = build_head(configured(**settings))
    logits = LOGITS[0, : head.channels]
    probabilities = head.probabilities(logits)
    assert head.decode(logits).equal(head.classes(probabilities))
    assert head.decode(logits).unique().tolist() == [0, 1, 2]
    torch.testing.assert_close(head.class_probabilities(probabilities).sum(0), torch.ones(6, 6, 6))
    assert head.class_probabilities(head.probabilities(head.background_logits()))[0] == pytest.approx(1)


def test_a_voxel_gets_the_class_whose_regions_fit_best_in_any_order():
    #                       neither  whole  both  a sure spleen in a doubted whole, and the reverse
    logits = torch.tensor([[-3.0, 3, 3, -1, -4], [-3, -3, 3, 4, 1]])
    config = configured(**REGIONS)
    assert build_network(config).out.conv.conv.out_channels == 2
    assert build_head(config).decode(logits).tolist() == [0, 1, 2, 2, 0]
    turned = config.model_copy(update={"regions": dict(reversed(config.regions.items()))})
    assert build_head(turned).decode(logits.flip(0)).tolist() == [0, 1, 2, 2, 0]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"regions": {"whole": [1, 2]}}, "liver and spleen belong to the same regions"),
        ({"regions": {"liver": [1]}}, "background and spleen belong to the same regions"),
        ({"regions": None}, "needs `regions`"),
        (PARTIAL, "labels.annotated works with train_on: classes"),
        ({"loss": {"name": "CrossEntropyLoss"}}, "BCEWithLogitsLoss does"),
        ({"loss": {"softmax": True}}, "loss.softmax"),
        ({"loss": {"weight": {"liver": 2}}}, "there is no region liver"),
    ],
)
def test_what_regions_cannot_express_is_refused(settings, said):
    with pytest.raises(ConfigError, match=said):
        build_loss(configured(**REGIONS | settings))


@pytest.mark.parametrize("loss", [{}, {"include_background": False}, {"name": "own_parts.PassingLoss"}])
def test_regions_are_trained_with_dice_and_binary_cross_entropy(loss):
    loss = {"name": "DiceCELoss"} | loss
    expected = DiceLoss(sigmoid=True)(REGION_LOGITS, REGION_TARGET)
    expected += binary_cross_entropy_with_logits(REGION_LOGITS, REGION_TARGET)
    torch.testing.assert_close(build_loss(configured(**REGIONS, loss=loss))(REGION_LOGITS, LABEL), expected)


def test_a_regions_weight_scales_both_terms():
    weight = torch.tensor([1.0, 3])
    expected = DiceLoss(sigmoid=True, weight=weight)(REGION_LOGITS, REGION_TARGET)
    expected += binary_cross_entropy_with_logits(REGION_LOGITS, REGION_TARGET, weight.reshape(2, 1, 1, 1))
    loss = build_loss(configured(**REGIONS, loss={"name": "DiceCELoss", "weight": {"Spleen": 3}}))
    torch.testing.assert_close(loss(REGION_LOGITS, LABEL), expected)


@pytest.mark.parametrize("name", ["BalancedDiceCELoss", "DiceCELoss", "DiceLoss"])
def test_regions_leave_ignored_voxels_out(name):
    logits, label = REGION_LOGITS.clone().requires_grad_(), LABEL.clone()
    label[:, :, 2:] = -1
    loss = build_loss(configured(**REGIONS, labels={"ignore": 255}, loss={"name": name}))
    value = loss(logits, label)
    value.backward()
    torch.testing.assert_close(value, loss(REGION_LOGITS[:, :, :2], LABEL[:, :, :2]))
    assert not logits.grad[:, :, 2:].any() and logits.grad[:, :, :2].all()


def test_a_fully_annotated_case_has_the_usual_loss():
    loss = build_loss(configured(**PARTIAL))(LOGITS, LABEL, ["site_b_1", "site_b_2"])
    torch.testing.assert_close(loss, build_loss(configured())(LOGITS, LABEL))


def test_an_unannotated_class_counts_as_background_in_its_own_patch_only():
    label = torch.stack([LABEL[0].masked_fill(LABEL[0] == 2, 0), LABEL[1]])
    probabilities = LOGITS[:1].softmax(1)
    merged = torch.stack([probabilities[:, 0] + probabilities[:, 2], probabilities[:, 1]], dim=1)
    expected = (cross_entropy(merged.log(), label[:1, 0]) + cross_entropy(LOGITS[1:], label[1:, 0])) / 2
    loss = build_loss(configured(**PARTIAL, loss={"name": "CrossEntropyLoss"}))
    torch.testing.assert_close(loss(LOGITS, label, ["site_a_1", "site_b_1"]), expected)
    torch.testing.assert_close(loss(LOGITS, LABEL, ["site_a_1", "site_b_1"]), expected)  # with stray voxels of it


def test_an_unannotated_class_is_not_pushed_towards_background():
    label = LABEL.masked_fill(LABEL == 2, 0)
    loss = build_loss(configured(**PARTIAL))
    as_background = 40 * AsDiscrete(to_onehot=3, dim=1)(label)
    as_spleen = 40 * AsDiscrete(to_onehot=3, dim=1)(LABEL)
    cases = ["site_a_1", "site_a_2"]
    assert loss(as_spleen, label, cases).item() == pytest.approx(loss(as_background, label, cases).item(), abs=1e-6)

    logits = LOGITS.clone().requires_grad_()
    loss(logits, label, cases).backward()
    assert (logits.grad[:, 2:][label == 0] <= 0).all()


def test_an_unannotated_class_is_not_scored():
    head = build_head(configured(**PARTIAL))
    full = head.overlap(LOGITS[0], LABEL[0], "site_b_1").tolist()
    assert head.overlap(LOGITS[0], LABEL[0], "site_a_1").tolist() == [full[0], [0, 0, 0]]
    assert dice(0, 0, 0) is None and all(full[1])
