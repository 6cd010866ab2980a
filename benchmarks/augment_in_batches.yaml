# The other of the pair: the same transforms under batch_augment.
extends: augment_with_monai.yaml
augment: []
batch_augment:
  - {name: RandFlip, spatial_axis: 0, prob: 0.5}
  - {name: RandAffine, prob: 0.3, rotate_range: [0.26, 0.26, 0.26], scale_range: [0.15, 0.15, 0.15], padding_mode: border}
  - {name: RandScaleIntensity, prob: 0.3, factors: 0.25}
  - {name: RandGaussianNoise, prob: 0.15, std: 0.1}
  - {name: RandAdjustContrast, prob: 0.3, gamma: [0.7, 1.5]}
