"""The sizes of the built-in data sets, which are known without a download."""

# The number of training images, and their height, width and channels.
BUILT_IN_SIZES = {
    "cifar10": (50_000, (32, 32, 3)),
    "celeba": (162_770, (64, 64, 3)),
    "digits": (1797, (8, 8, 1)),
}
