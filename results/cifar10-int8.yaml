# The model of cifar10-hub.yaml with 8-bit weights, on the same seeds.
only: [cifar10]
datasets:
  cifar10:
    model: examples.quantize:load_int8_model
grid:
  eta: [0.0]
  steps: [10]
sampling:
  n: 2048
