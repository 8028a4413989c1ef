"""Translates the layer names of the DDIM authors and of old diffusers releases to diffusers'."""

import re
from collections.abc import Collection

from torch import Tensor

# The authors' names for layers, and diffusers'. Applied in order.
_RENAMES = [
    (r"^temb\.dense\.0", "time_embedding.linear_1"),
    (r"^temb\.dense\.1", "time_embedding.linear_2"),
    (r"^norm_out", "conv_norm_out"),
    (r"^mid\.block_1", "mid_block.resnets.0"),
    (r"^mid\.block_2", "mid_block.resnets.1"),
    (r"^mid\.attn_1", "mid_block.attentions.0"),
    (r"^down\.", "down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.attn\.", ".attentions."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.temb_proj\.", ".time_emb_proj."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm\.", ".group_norm."),
    (r"\.([qkv])\.", r".to_\1."),
    (r"\.proj_out\.", ".to_out.0."),
    (r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.", r".to_\1\2\3."),
    (r"\.proj_attn\.", ".to_out.0."),
]


def count_levels(names: Collection[str]) -> int:
    """Return the number of resolutions of the U-Net whose parameters are `names`."""
    return len({match[1] for name in names if (match := re.match(r"down\w*\.(\d+)\.", name))})


def convert_layer_names(state: dict[str, Tensor]) -> dict[str, Tensor]:
    level_count = count_levels(state)
    return dict(_convert_parameter(name, tensor, level_count) for name, tensor in state.items())


def _convert_parameter(name: str, tensor: Tensor, level_count: int) -> tuple[str, Tensor]:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    # The authors number the upsampling levels from the output, and diffusers from the middle.
    name = re.sub(r"^up\.(\d+)", lambda match: f"up_blocks.{level_count - 1 - int(match[1])}", name)
    # The authors' attention projections are 1×1 convolutions, and diffusers' are linear layers.
    is_projection = ".to_" in name and tensor.shape[2:] == (1, 1)
    return name, tensor[:, :, 0, 0] if is_projection else tensor
