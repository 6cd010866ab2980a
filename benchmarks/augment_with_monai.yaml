# One of a pair of runs on the hippocampus that differ only in who augments: here, MONAI's dictionary transforms.
num_classes: 3
data: {root: data/Task04_Hippocampus, modality: MR}
preprocess: {spacing: [1, 1, 1]}
patch_size: [32, 48, 32]
augment:
  - {name: RandFlipd, spatial_axis: 0, prob: 0.5}
  - {name: RandAffined, prob: 0.3, rotate_range: [0.26, 0.26, 0.26], scale_range: [0.15, 0.15, 0.15], padding_mode: border}
  - {name: RandScaleIntensityd, prob: 0.3, factors: 0.25}
  - {name: RandGaussianNoised, prob: 0.15, std: 0.1}
  - {name: RandAdjustContrastd, prob: 0.3, gamma: [0.7, 1.5]}
model: {name: dynunet, filters: [8, 16, 32, 64], res_block: true}
loss: {name: DiceCELoss, include_background: false}
optimizer: {name: AdamW, lr: 5e-3, weight_decay: 1e-2}
train: {steps: 1500, val_every: 1500, batch_size: 2, schedule: cosine, warmup: 0.03, clip_grad_norm: 2, short_axis_first: true}
inference: {overlap: 0.25}
precision: fp32
