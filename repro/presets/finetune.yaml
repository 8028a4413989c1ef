# The CIFAR10 cells without the authors' checkpoint. The public model has raw weights, and an EMA
# with decay 0.9999 depends almost only on the last 20,000 steps, so fine-tuning rebuilds it.
only: [cifar10]
datasets:
  cifar10:
    model: train
    init_from: google/ddpm-cifar10-32
training:
  steps: 20000
  checkpoint_minutes: 1
