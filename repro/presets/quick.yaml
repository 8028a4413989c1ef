# A short run for a laptop: the authors' CIFAR10 checkpoint, three cells, few samples.
# An FID estimate can give the verdict `fail`, but not `pass`. A larger sampling.n reuses all samples.
only: [cifar10]
datasets:
  cifar10:
    model: https://heibox.uni-heidelberg.de/f/2e4f01e2d9ee49bab1d5/?dl=1
grid:
  eta: [0.0, 1.0, hat]
  steps: [10]
sampling:
  n: 2048
  screen: true
