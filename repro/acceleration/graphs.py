"""CUDA graphs, which replace thousands of kernel launches with one."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


def capture_graph(
    function: Callable[..., Tensor], example_inputs: Sequence[Tensor]
) -> Callable[..., Tensor]:
    """Return `function` as a graph replay for inputs with the shapes of `example_inputs`.

    `function` runs twice as a warm-up, with its side effects. If it synchronizes with the host,
    it cannot be captured and is returned unchanged.
    """
    static_inputs = [tensor.clone() for tensor in example_inputs]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            function(*static_inputs)
            with forbid_synchronization():
                function(*static_inputs)
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        warnings.warn(f"continuing without a CUDA graph: {error}", stacklevel=1)
        return function
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    # NCCL's watchdog thread calls CUDA during the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        static_output = function(*static_inputs)

    def replay_graph(*inputs: Tensor) -> Tensor:
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return static_output.clone()

    return replay_graph


@contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Raise RuntimeError on any operation that makes the host wait for the GPU."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
