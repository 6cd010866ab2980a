# A small DynUNet for the audit's benchmark. It trains in a few minutes on one core.
num_classes: 3
data: {root: data/Task04_Hippocampus, modality: MR, fold: 0}
preprocess: {spacing: [1, 1, 1]}
patch_size: [32, 48, 32]
augment:
  - {name: RandFlipd, spatial_axis: 0, prob: 0.5}
model: {name: dynunet, filters: [8, 16, 32, 64], res_block: true}
loss: {name: DiceCELoss, include_background: false}
optimizer: {name: AdamW, lr: 5e-3, weight_decay: 1e-2}
train: {steps: 1500, val_every: 1500, batch_size: 2, schedule: cosine, warmup: 0.03, clip_grad_norm: 2}
inference: {overlap: 0.25}
