# A small UNETR on Decathlon's hippocampus MRI, in nine minutes on a CPU.
# Get the data with: segpilot download hippocampus
num_classes: 3
data: {root: data/Task04_Hippocampus, modality: MR} # without a split of its own, fold 0 of 5 validates
preprocess: {spacing: [1, 1, 1]} # no window, so each scan is z-scored
patch_size: [32, 48, 32]
augment:
  - {name: RandFlipd, spatial_axis: 0, prob: 0.5}
model: {name: unetr, feature_size: 8, hidden_size: 96, mlp_dim: 192, num_heads: 4, proj_type: perceptron}
loss: {name: DiceCELoss, include_background: false}
optimizer: {name: AdamW, lr: 3e-3, weight_decay: 1e-2}
train: {max_minutes: 9, val_every: 1000, batch_size: 2, schedule: cosine, warmup: 0.03, clip_grad_norm: 2}
