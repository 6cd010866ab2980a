import numpy as np
import pytest
import torch

from modeling_builders import LABEL, LOGITS, configured
from segpilot.core.losses import build_loss
from segpilot.runtime.interpolation import Neighbours
from segpilot.training.between_voxels import between_voxels


@pytest.mark.parametrize("axis", range(3))
def test_the_logits_are_read_as_prediction_reads_them_up_to_half_a_voxel_away(axis):
    dim = axis + 2
    voxels = np.arange(LOGITS.shape[dim])
    ramp = torch.zeros_like(LOGITS) + torch.tensor(voxels).reshape(-1, *[1] * (2 - axis)).float()
    shifts = []
    for seed in range(20):
        torch.manual_seed(seed)
        shifts.append(float((between_voxels(ramp, [axis], progress=1) - ramp)[0, 0, 1, 1, 1]))
        torch.manual_seed(seed)
        expected = Neighbours.of(voxels + shifts[-1], len(voxels)).interpolate(LOGITS, dim)
        torch.testing.assert_close(between_voxels(LOGITS, [axis], progress=1), expected)
    assert -0.5 <= min(shifts) < -0.3 and 0.3 < max(shifts) <= 0.5


def test_the_first_half_of_a_run_has_the_plain_loss():
    plain = build_loss(configured())
    interpolating = build_loss(configured(train={"interpolate_logits": [0, 1, 2]}))
    assert interpolating(LOGITS, LABEL, progress=0.4) == plain(LOGITS, LABEL, progress=0.4)
    assert interpolating(LOGITS, LABEL, progress=0.6) != plain(LOGITS, LABEL, progress=0.6)


def test_a_thin_structure_keeps_its_thickness_on_a_finer_grid():
    label = torch.zeros(1, 1, 9, 1, 1)
    label[:, :, 4] = 1

    def thickness(axes):
        torch.manual_seed(0)
        loss = build_loss(configured(loss={"name": "CrossEntropyLoss"}, train={"interpolate_logits": axes}))
        logits = torch.cat([12 * (1 - label), 3 * label, -9 * torch.ones_like(label)], dim=1).requires_grad_()
        optimizer = torch.optim.SGD([logits], lr=5)
        for _ in range(300):
            optimizer.zero_grad()
            loss(logits, label, progress=1).backward()
            optimizer.step()
        fine = Neighbours.of(np.arange(0, 8, 0.01), 9).interpolate(logits.detach(), dim=2)
        return 0.01 * int((fine.argmax(1) == 1).sum())

    assert thickness([]) < 0.7
    assert thickness([0]) == pytest.approx(1, abs=0.15)
