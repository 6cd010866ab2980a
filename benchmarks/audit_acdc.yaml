# A small slice-wise DynUNet for the audit's benchmark. It trains in a few minutes on one core.
num_classes: 4
data: {root: data/acdc, modality: MR, fold: 0}
preprocess: {spacing: [2, 2, 10]}
patch_size: [80, 80, 1]
augment:
  - {name: RandScaleIntensityd, prob: 0.3, factors: 0.25}
model:
  name: dynunet
  filters: [16, 24, 32, 64, 96]
  kernel_size: [[3, 3, 1], [3, 3, 1], [3, 3, 1], [3, 3, 1], [3, 3, 1]]
  strides: [[1, 1, 1], [2, 2, 1], [2, 2, 1], [2, 2, 1], [2, 2, 1]]
  norm_name: batch
loss: {name: DiceCELoss, include_background: false, batch: true}
optimizer: {name: AdamW, lr: 5e-3, weight_decay: 1e-2}
train:
  steps: 4000
  val_every: 4000
  batch_size: 8
  foreground_share: 0.67
  patch_placement: anywhere
  short_axis_first: true
  schedule: cosine
  warmup: 0.03
  clip_grad_norm: 2
inference: {overlap: 0.25, batch_size: 16}
