"""Generates uint8 images from a model, with the DDIM update or a custom sampler."""
