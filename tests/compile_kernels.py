"""Compiles each form of the Triton kernels for the given compute capabilities, without a GPU."""

import sys
from functools import partialmethod
from types import SimpleNamespace

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

from repro.acceleration.cuda_kernels import Activation, allocate_like, apply_group_norm
from repro.acceleration.split_convolution import SplitConvolution


def compile_only(kernel, *arguments, run=triton.JITFunction.run, **options):
    return run(kernel, *arguments, **options | {"warmup": True})


def select_target(capability):
    triton.JITFunction.run = partialmethod(compile_only)
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)


@torch.no_grad()
def launch_kernels():
    half = torch.float16
    large, small = (torch.empty(2, 128, side, side) for side in (32, 16))
    bias, skip = torch.empty(128), torch.empty(2, 256, 32, 32)
    pending, concatenated = Activation(large.half(), bias, large), allocate_like(large, 384, half)
    apply_group_norm(nn.GroupNorm(32, 384), pending, half, skip, concatenated)
    pending.evaluate(half)
    pending = Activation(small.half(), bias, small)
    apply_group_norm(nn.GroupNorm(32, 128), pending, half, materialize=True, silu=False)
    apply_group_norm(nn.GroupNorm(32, 128), Activation(small), torch.float32)
    SplitConvolution(nn.Conv2d(3, 128, 3))(large[:, :3])
    SplitConvolution(nn.Conv2d(128, 3, 3))(large)
    SplitConvolution(nn.Conv2d(128, 192, (1, 7)), relu=True, output_dtype=half)(large.half())


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        select_target(int(argument))
        launch_kernels()
