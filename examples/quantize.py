"""8-bit weight quantization, as an example of a model as code. See docs/models.md."""

import torch
from diffusers import UNet2DModel


def load_int8_model():
    model = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False)
    return quantize_weights(model)


@torch.no_grad()
def quantize_weights(model):
    """Round each convolution and linear weight to int8, with one scale per output channel.

    The rounded values are stored as floats, so this measures quality and not speed.
    """
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            channels = layer.weight.flatten(1)
            scale = channels.abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
            layer.weight.copy_(((channels / scale).round() * scale).view_as(layer.weight))
    return model
