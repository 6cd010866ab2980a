import pytest
import torch
from monai.losses import DiceCELoss, DiceLoss
from monai.transforms import AsDiscrete
from torch.nn.functional import cross_entropy

from modeling_builders import LABEL, LOGITS, configured
from segpilot.core.losses import BalancedDiceCELoss, SegmentationLoss, build_loss
from segpilot.errors import ConfigError

MONAIS = {"name": "DiceCELoss"}


def test_dice_ce_loss_is_monais():
    monais = DiceCELoss(to_onehot_y=True, softmax=True)(LOGITS, LABEL)
    loss = build_loss(configured(loss=MONAIS))
    assert type(loss.criterion) is DiceCELoss and loss(LOGITS, LABEL) == monais
    assert loss(torch.stack([LOGITS] * 3, 1), LABEL) == pytest.approx(monais)
    assert build_loss(configured(loss=MONAIS, labels={"ignore": 255}))(LOGITS, LABEL) == pytest.approx(monais)


@pytest.mark.parametrize("settings", [{}, {"include_background": False, "batch": True}, {"label_smoothing": 0.1}])
def test_class_weights_in_dice_ce_loss_act_as_in_monai(settings):
    monais = DiceCELoss(to_onehot_y=True, softmax=True, weight=torch.tensor([1.0, 1, 5]), **settings)
    ours = build_loss(configured(loss=MONAIS | settings | {"weight": {"Spleen": 5}}))
    torch.testing.assert_close(ours(LOGITS, LABEL), monais(LOGITS, LABEL))


def test_the_default_loss_weighs_classes_by_their_size_and_ends_as_monais():
    label = LABEL.masked_fill(torch.arange(6) > 0, 0)
    loss = build_loss(configured())
    dice = DiceLoss(to_onehot_y=True, softmax=True, include_background=False, batch=True)(LOGITS, label)
    weights = (label.flatten().bincount() + 50) ** -0.5
    torch.testing.assert_close(loss(LOGITS, label), dice + cross_entropy(LOGITS, label[:, 0], weights))
    torch.testing.assert_close(loss(LOGITS, label, progress=1), dice + cross_entropy(LOGITS, label[:, 0]))
    assert loss.criterion.num_classes == 3


@pytest.mark.parametrize(("fade", "progress", "as_at"), [(0.4, 0, 0), (0.4, 0.2, 0.5), (0.4, 0.7, 1), (0, 0, 1)])
def test_the_default_loss_can_fade_within_a_share_of_the_run(fade, progress, as_at):
    label = LABEL.masked_fill(torch.arange(6) > 0, 0)
    early = build_loss(configured(loss={"fade": fade}))
    assert early(LOGITS, label, progress=progress) == build_loss(configured())(LOGITS, label, progress=as_at)


@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize(
    "settings",
    [{}, {"batch": False}, {"jaccard": True}, {"squared_pred": True}, {"reduction": "sum"}, {"label_smoothing": 0.1}],
)
@pytest.mark.parametrize("include_background", [False, True])
def test_without_its_balance_the_default_loss_and_its_gradient_are_monais(classes, settings, include_background):
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(2, classes, 6, 5, 4, generator=random).requires_grad_()
    label = torch.randint(classes, (2, 1, 6, 5, 4), generator=random)
    settings = {
        "batch": True,
        "include_background": include_background,
        "to_onehot_y": True,
        "softmax": True,
    } | settings
    settings["weight"] = torch.rand(classes, generator=random)
    ours = BalancedDiceCELoss(classes, balance=0, lambda_missed=0, **settings)(logits, label)
    monais = DiceCELoss(**settings)(logits, label)
    torch.testing.assert_close(ours, monais)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, monais)))


def test_a_false_positive_costs_for_the_named_class_only_and_more_as_the_run_goes_on():
    def extra(label, progress):
        plain, charging = (build_loss(configured(loss=loss)) for loss in ({}, {"lambda_false": {"spleen": 0.5}}))
        return charging(LOGITS, label, progress=progress) - plain(LOGITS, label, progress=progress)

    without_spleen, without_liver = LABEL.clamp(max=1), LABEL * (LABEL == 2)
    false_volumes = LOGITS.softmax(1)[:, 2].sum((1, 2, 3))
    torch.testing.assert_close(extra(without_spleen, 1), 0.5 * false_volumes.log1p().mean() / 2)
    assert extra(without_spleen, 0) == extra(without_liver, 1) == 0


def test_the_default_loss_fades_in_a_subclass_that_takes_no_progress():
    class Doubled(BalancedDiceCELoss):
        def forward(self, logits, label):
            return 2 * super().forward(logits, label)

    plain = build_loss(configured())
    doubled = SegmentationLoss(Doubled(3, to_onehot_y=True, softmax=True), plain.head, 3)
    missing = LOGITS + torch.tensor([9.0, 0, 0]).view(3, 1, 1, 1)
    assert doubled(missing, LABEL, progress=0.9) == 2 * plain(missing, LABEL, progress=0.9) < 2 * plain(missing, LABEL)


def test_a_class_of_weight_zero_costs_nothing_when_it_is_missed():
    missing = LOGITS - torch.tensor([0, 0, 9.0]).view(3, 1, 1, 1)
    without_the_cost = build_loss(configured(loss={"weight": [1, 1, 0], "lambda_missed": 0}))
    assert build_loss(configured(loss={"weight": [1, 1, 0]}))(missing, LABEL) == without_the_cost(missing, LABEL)
    assert build_loss(configured())(missing, LABEL) > build_loss(configured(loss={"lambda_missed": 0}))(missing, LABEL)


HEADS = {
    "classes": {},
    "ignored voxels": {"labels": {"ignore": 255}},
    "regions": {"train_on": "regions", "regions": {"organs": [1, 2], "spleen": [2]}},
    "partial labels": {"labels": {"annotated": {"site_a*": [2]}}},
}


@pytest.mark.parametrize("settings", HEADS.values(), ids=HEADS)
def test_a_small_class_whose_probability_is_near_zero_is_still_pulled_up(settings):
    label = torch.zeros(1, 1, 40, 40, 40, dtype=torch.long)
    label[..., :3, :3, :3] = 2

    def pull(**loss):
        segmentation_loss = build_loss(configured(**settings, loss=loss))
        logits = torch.full((1, segmentation_loss.head.channels, 40, 40, 40), -10.0)
        logits[:, 0] = -10 if "regions" in settings else 10
        segmentation_loss(logits.requires_grad_(), label, ["site_a_1"]).backward()
        return -logits.grad[0, -1, :3, :3, :3].sum()

    assert pull() > 10 * pull(**MONAIS) > 0


@pytest.mark.parametrize("settings", HEADS.values(), ids=HEADS)
def test_a_missed_class_of_one_voxel_gets_a_whole_class_share_of_the_gradient(settings):
    loss = build_loss(configured(**settings, loss={"balance": 0}))

    def pull(position, logit=-10.0, progress=0):
        label = torch.zeros(1, 1, 24, 24, 24, dtype=torch.long)
        label[..., *position] = 2
        logits = torch.full((1, loss.head.channels, 24, 24, 24), -10.0)
        logits[:, 0] = -10 if "regions" in settings else 10
        logits[0, -1, *position] = logit
        loss(logits.requires_grad_(), label, ["site_a_1"], progress).backward()
        return -logits.grad[0, -1, *position]

    middle, edge = (12, 12, 12), (12, 12, 1)
    assert pull(middle) == pytest.approx(1 / 2, abs=0.01)
    assert pull(middle, progress=0.5) == pytest.approx(1 / 4, abs=0.01)
    assert pull(edge) < 0.01
    assert pull(middle, logit=20.0) < 0.01


@pytest.mark.parametrize("weight", [{}, {"weight": [1, 2, 3]}])
@pytest.mark.parametrize(
    "name", ["BalancedDiceCELoss", "DiceCELoss", "own_parts.PassingLoss", "DiceLoss", "CrossEntropyLoss"]
)
def test_ignored_voxels_count_as_if_they_were_not_there(name, weight):
    loss = {"name": name, **weight}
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


@pytest.mark.parametrize("settings", [{}, {"batch": True}, {"include_background": False}])
def test_class_weights_act_as_in_monai(settings):
    weight = torch.tensor([1.0, 2, 5])
    ours = build_loss(configured(loss={"name": "DiceLoss", "weight": [1, 2, 5], **settings}))
    if "include_background" in settings:
        weight = weight[1:]
    assert ours(LOGITS, LABEL) == DiceLoss(to_onehot_y=True, softmax=True, weight=weight, **settings)(LOGITS, LABEL)


def test_each_deeper_output_counts_half_as_much_against_a_label_of_its_size():
    label = LABEL[:, :, :3, :3, :3].repeat_interleave(2, 2).repeat_interleave(2, 3).repeat_interleave(2, 4)
    coarse = LOGITS[:, :, 3:, 3:, 3:]
    loss = build_loss(configured())
    expected = (2 * loss(LOGITS, label) + loss(coarse, LABEL[:, :, :3, :3, :3])) / 3
    torch.testing.assert_close(loss([LOGITS, coarse], label), expected)


def test_the_loss_is_computed_in_float32():
    assert build_loss(configured())(LOGITS.bfloat16(), LABEL) == build_loss(configured())(
        LOGITS.bfloat16().float(), LABEL
    )


@pytest.mark.parametrize("name", ["BCEWithLogitsLoss", "L1Loss", "NLLLoss"])
def test_a_loss_of_torch_that_means_something_else_is_refused(name):
    with pytest.raises(ConfigError, match=f"loss.name: {name} doesn't fit.*CrossEntropyLoss does"):
        build_loss(configured(loss={"name": name}))


@pytest.mark.parametrize("name", ["PassingLoss", "LossWithItsOwnSoftmax"])
def test_a_subclass_gets_what_its_base_class_would(name):
    ours = build_loss(configured(loss={"name": f"own_parts.{name}"}))
    assert ours(LOGITS, LABEL) == DiceCELoss(to_onehot_y=True, softmax=True)(LOGITS, LABEL)


@pytest.mark.parametrize("name", ["LossWithoutSoftmax", "LossThatDropsItsKwargs"])
def test_a_subclass_at_which_a_derived_value_does_not_arrive_is_refused_by_name(name):
    with pytest.raises(ConfigError, match=r"needs (softmax|to_onehot_y)=True, but was built with \w+=False"):
        build_loss(configured(loss={"name": f"own_parts.{name}"}))
