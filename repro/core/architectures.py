"""DDPM's U-Net as a `UNet2DModel` config, and estimates of such a network's size and cost."""

from collections.abc import Sequence

from repro.core.datasets import BUILT_IN_SIZES
from repro.core.limits import MAX_BLOCKS, MAX_IMAGE_SIDE, MAX_PARAMETERS
from repro.core.types import Record

PAPER_CHANNELS = {"cifar10": (128, 256, 256, 256), "celeba": (128, 256, 256, 256, 512)}
PAPER_SHAPES = {name: BUILT_IN_SIZES[name][1] for name in PAPER_CHANNELS}
_DIFFUSERS_DEFAULT_CHANNELS = (224, 448, 672, 896)


def build_unet_config(
    shape: Sequence[int],
    channels: Sequence[int],
    blocks: int = 2,
    attention_at: Sequence[int] = (16,),
    groups: int = 32,
) -> Record:
    height, width, channel_count = shape
    block_prefixes = [
        "Attn" if height >> level in attention_at else "" for level in range(len(channels))
    ]
    return {
        "sample_size": height if height == width else [height, width],
        "in_channels": channel_count,
        "out_channels": channel_count,
        "block_out_channels": list(channels),
        "layers_per_block": blocks,
        "down_block_types": [f"{prefix}DownBlock2D" for prefix in block_prefixes],
        "up_block_types": [f"{prefix}UpBlock2D" for prefix in reversed(block_prefixes)],
        "norm_num_groups": groups,
        # Where DDPM's network differs from diffusers' defaults.
        "attention_head_dim": None,
        "downsample_padding": 0,
        "flip_sin_to_cos": False,
        "freq_shift": 1,
        "norm_eps": 1e-6,
    }


def build_paper_unet_config(dataset_name: str) -> Record:
    return build_unet_config(PAPER_SHAPES[dataset_name], PAPER_CHANNELS[dataset_name])


def get_image_shape(unet: Record) -> tuple[int, int, int]:
    size = unet["sample_size"]
    height, width = (size, size) if isinstance(size, int) else size
    return height, width, unet.get("in_channels", 3)


def is_wide(unet: Record) -> bool:
    """Return whether matrix products, and not per-layer overhead, dominate the run time."""
    return max(unet.get("block_out_channels", _DIFFUSERS_DEFAULT_CHANNELS)) >= 64


def find_size_error(unet: Record) -> str | None:
    """Return the limit that `unet` exceeds. A small config can request unbounded memory."""
    channels = unet.get("block_out_channels", _DIFFUSERS_DEFAULT_CHANNELS)
    if max(get_image_shape(unet)) > MAX_IMAGE_SIDE:
        return f"its images exceed {MAX_IMAGE_SIDE:,} pixels per side"
    if len(channels) * unet.get("layers_per_block", 2) > MAX_BLOCKS:
        return f"it has over {MAX_BLOCKS} blocks in its downsampling path"
    if estimate_network_cost(unet)[0] + (unet.get("time_embedding_dim") or 0) ** 2 > MAX_PARAMETERS:
        return f"it has over {MAX_PARAMETERS:,} parameters"
    return None


def estimate_network_cost(unet: Record) -> tuple[float, float]:
    """Return (parameter count, FLOP per forward pass) without building the network.

    Both grow with the squared channel count of each level. The coefficients are fitted to the
    paper's two networks.
    """
    height, width, _ = get_image_shape(unet)
    depth = unet.get("layers_per_block", 2) + 1
    squared_channels = [
        channels**2 for channels in unet.get("block_out_channels", _DIFFUSERS_DEFAULT_CHANNELS)
    ]
    area_weighted_sum = sum(
        square * height * width / 4**level for level, square in enumerate(squared_channels)
    )
    return 56 * depth * sum(squared_channels), 104 * depth * area_weighted_sum
