"""CheckLabelsd in a plain MONAI pipeline: a stray value is named on the CPU, and never becomes a CUDA assert.

python examples/check_labels_in_monai.py 14 data/btcv/labelsTr/*.nii.gz
"""

import sys

from monai.transforms import AsDiscreted, Compose, LoadImaged

from segpilot.transforms import CheckLabelsd

num_classes = int(sys.argv[1])
pipeline = Compose(
    [
        LoadImaged(keys="label", ensure_channel_first=True),
        CheckLabelsd(keys="label", num_classes=num_classes),
        AsDiscreted(keys="label", to_onehot=num_classes),
    ],
)

for file in sys.argv[2:]:
    try:
        one_hot = pipeline({"label": file})["label"]
    except RuntimeError as error:  # Compose wraps the transform's error
        print(error.__cause__)
    else:
        print(f"{file} is sound: {len(one_hot)} channels.")
