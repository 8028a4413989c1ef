# DPM-Solver++ beside the paper's samplers, and Table 2, from the model of cifar10-hub.yaml.
only: [cifar10]
datasets:
  cifar10:
    model: google/ddpm-cifar10-32
grid:
  eta: [0.0, 1.0]
  steps: [10]
  samplers: [DPM-Solver++]
sampling:
  n: 2048
table2:
  n: 128
  steps: [10, 20, 50, 100]
