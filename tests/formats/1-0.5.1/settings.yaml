# Release 0.5.1 created run/ from these settings. Never regenerate it: later releases must open it.
only: [digits, trained]
datasets:
  digits: {model: model, spacing: quadratic}
  trained:
    images: images.npz
    network: {channels: [4], blocks: 1, attention_at: [], groups: 2}
grid: {eta: [0, hat], steps: [3], samplers: [DPM-Solver++, "stored_sampler:sample"]}
sampling: {n: 12}
scoring: {metric: pixels}
table2: {n: 4, steps: [2]}
training: {steps: 3, batch_size: 4, processes: 1}
