"""Networks with seeded weights. They cost as much as trained ones, and need no download."""

from pathlib import Path
from unittest import mock

import torch
from diffusers import UNet2DModel
from torch import nn
from torch_fidelity import feature_extractor_inceptionv3 as inception_module

from repro.core.types import Record
from repro.models.spec import PAPER_SCHEDULER, ModelSpec
from repro.models.store import Model


def create_seeded_model(unet_config: Record) -> Model:
    torch.manual_seed(0)
    return Model(UNet2DModel(**unet_config), ModelSpec(unet_config, PAPER_SCHEDULER), {})


def save_seeded_inception(path: Path) -> Path:
    """Save weights that keep the features' magnitude and have non-trivial batch norms."""
    network_class = inception_module.FeatureExtractorInceptionV3
    with (  # torch-fidelity's constructor always loads weights
        mock.patch.object(inception_module, "load_state_dict_from_url"),
        mock.patch.object(network_class, "load_state_dict"),
    ):
        network = network_class("seeded", ["2048"])
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.get_buffer("running_var"), 0.8, 1.2)
            nn.init.normal_(layer.get_buffer("running_mean"), std=0.1)
            nn.init.normal_(layer.bias, std=0.1)
    torch.save(network.state_dict(), path)
    return path
