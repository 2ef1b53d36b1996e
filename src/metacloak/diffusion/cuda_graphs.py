"""CUDA graphs. A UNet pass has thousands of kernels that run faster than Python launches them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

PassFunction = Callable[..., Sequence[Tensor]]


class CudaGraphFunction:
    """Runs a function eagerly at the first call, captures it at the second, and then replays it.

    The function must take tensors of fixed shapes, draw no random numbers, and never synchronize.
    Any other tensor that it reads or writes must keep its address.
    """

    def __init__(
        self, function: PassFunction, device: torch.device, sibling: CudaGraphFunction | None
    ) -> None:
        """Wrap `function` on `device`. It shares the memory pool of `sibling`, if one is given."""
        self._function = function
        self._stream: torch.cuda.Stream = sibling._stream if sibling else torch.cuda.Stream(device)
        self._pool: Any = sibling._pool if sibling else torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_inputs: list[Tensor] = []
        self._static_outputs: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the function's outputs for `inputs`, as tensors that no later call modifies."""
        if not self._static_inputs:
            self._static_inputs = [tensor.clone() for tensor in inputs]
            return self._function(*inputs)
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        with torch.cuda.device(self._stream.device):
            self._graph = self._graph or self._capture_graph()
            self._graph.replay()
        return [tensor.clone() for tensor in self._static_outputs]

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="relaxed"):
            self._static_outputs = self._function(*self._static_inputs)
        return graph
