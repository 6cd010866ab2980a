import numpy as np
import pytest
import torch
from monai import transforms as mt

from builders import make_case, save, with_voxel
from segpilot.transforms import CheckLabelsd


@pytest.mark.parametrize(("value", "said"), [(255, "255 (2 voxels)"), (-1, "-1 (2 voxels)"), (0.5, "0.5 (2 voxels)")])
def test_check_labels_in_a_compose_of_ones_own(value, said):
    save("label.nii.gz", with_voxel(value, (0, 0, slice(2)), np.float32)(make_case(0)[1]))
    with pytest.raises(RuntimeError) as wrapped:
        mt.Compose([mt.LoadImaged("label"), CheckLabelsd("label", 3)])({"label": "label.nii.gz"})
    error = wrapped.value.__cause__
    assert isinstance(error, ValueError)
    assert all(words in str(error) for words in ("label.nii.gz", said, "0 to 2"))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_check_labels_rounds_what_one_hot_would_truncate(kind):
    label = kind([[0.01, 0.9999, 2.04, 255]])
    assert mt.AsDiscrete(to_onehot=3)(label[:, :2])[0].tolist() == [1, 1]
    checked = CheckLabelsd("label", 3, ignore=255)({"label": label})["label"]
    assert type(checked) is type(label)
    assert checked.tolist() == [[0, 1, 2, 255]]
