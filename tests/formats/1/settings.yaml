# Release 0.1.0 made run/ from these settings. Never make it again: later releases must open it.
only: [digits]
datasets:
  digits:
    network: {channels: [4], blocks: 1, attention_at: [], groups: 2}
grid: {eta: [0, hat], steps: [2]}
sampling: {n: 12}
scoring: {metric: pixels}
training: {steps: 3, batch_size: 4, processes: 1, warmup_steps: 0}
