# All 50 cells from the authors' checkpoints. Nothing is trained.
datasets:
  cifar10:
    model: https://heibox.uni-heidelberg.de/f/2e4f01e2d9ee49bab1d5/?dl=1
  celeba:
    model: https://drive.google.com/uc?id=1R_H-fJYXSH79wfSKs9D-fuKQVan5L-GR
