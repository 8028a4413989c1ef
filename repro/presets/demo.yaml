# The complete workflow in minutes, with no download. It trains a small U-Net on scikit-learn's
# 8×8 digits, and scores each cell by the Fréchet distance on pixels.
device: cpu               # so that it also runs on a machine whose GPU torch cannot use
only: [digits]
datasets:
  digits:
    spacing: quadratic
    network: {channels: [16, 32], blocks: 1, attention_at: [], groups: 8}
grid:
  steps: [5, 10, 20, 50, 100]
sampling:
  n: 500
  batch_size: 500
scoring:
  metric: pixels
training:
  steps: 1500
  batch_size: 64
  learning_rate: 0.003
  warmup_steps: 100
  dropout: 0.0
  flips: false            # digits are not symmetric under a horizontal flip
  ema_decay: 0.995
  precision: float32
  processes: 1
  preview_every: 500
