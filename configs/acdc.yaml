# A small DynUNet on single slices of ACDC's cardiac MRI, in about nine minutes on a CPU.
# ACDC needs a registration. `segpilot init data/acdc` plans a 3D network for a GPU.
num_classes: 4

data:
  root: data/acdc
  modality: MR
  group: '^(patient\d+)' # both frames of a patient stay on one side of the split

preprocess:
  spacing: [1.98, 1.98, 10] # coarser than the scans. There is no window, so each scan is z-scored

patch_size: [64, 64, 1] # 13 cm of one slice, which holds the whole heart

batch_augment:
  - {name: RandAffine, prob: 0.5, rotate_range: [0, 0, 0.52], scale_range: [0.2, 0.2, 0], padding_mode: border}
  - {name: RandScaleIntensity, prob: 0.3, factors: 0.25}
  - {name: RandShiftIntensity, prob: 0.3, offsets: 0.3}
  - {name: RandGaussianNoise, prob: 0.15, std: 0.4} # with less, noisy scans are segmented badly
  - {name: RandAdjustContrast, prob: 0.3, gamma: [0.7, 1.5]}

model:
  name: dynunet
  filters: [16, 32, 48, 64, 96]
  kernel_size: [[3, 3, 1], [3, 3, 1], [3, 3, 1], [3, 3, 1], [3, 3, 1]]
  norm_name: batch

optimizer: {name: ConvMuon, lr: 0.01, weight_decay: 0.01}

train:
  max_minutes: 8
  val_every: 5000
  batch_size: 8
  schedule: cosine
  warmup: 0.03
  clip_grad_norm: 2
  balance_classes: true
  foreground_share: 0.67 # the rest of the patches show the far background
  patch_placement: anywhere
  short_axis_first: true # several times as fast on a CPU
  cache_on_device: true # 0.4 GB

inference:
  window_size: [176, 208, 1] # a whole slice
  keep_pieces: {foreground: 1} # there is one heart
