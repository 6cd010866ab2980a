# The most accurate recipe that we found for the hippocampus within an hour on a CPU.
extends: hippocampus_unetr_long.yaml
model: {name: dynunet, filters: [16, 32, 64, 128], res_block: true, deep_supervision: true}
train: {steps: 8000}
