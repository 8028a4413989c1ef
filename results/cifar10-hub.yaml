# CIFAR10 cells from a public model that is not the paper's checkpoint.
only: [cifar10]
datasets:
  cifar10:
    model: google/ddpm-cifar10-32
grid:
  cells:
    - {eta: 0.0, steps: 10}
    - {eta: 0.2, steps: 10}
    - {eta: 0.5, steps: 10}
    - {eta: 1.0, steps: 10}
    - {eta: hat, steps: 10}
    - {eta: 0.0, steps: 20}
    - {eta: 0.2, steps: 20}
    - {eta: 0.5, steps: 20}
    - {eta: 1.0, steps: 20}
    - {eta: hat, steps: 20}
    - {eta: 0.0, steps: 50}
sampling:
  n: 2048
