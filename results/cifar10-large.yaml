# One cell of cifar10-hub.yaml from more samples, to try the estimates on.
only: [cifar10]
datasets:
  cifar10:
    model: google/ddpm-cifar10-32
grid:
  eta: [0.0]
  steps: [10]
sampling:
  n: 10000
