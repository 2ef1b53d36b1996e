"""Merge a LoRA into copies of its layers, for passes that do not train it."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


class MergedLora:
    """Replaces six operators in each projection with one. The base weights are never modified."""

    def __init__(self, network: nn.Module) -> None:
        """Find peft's LoRA layers in `network`. Without any, `apply` has no effect."""
        self._layers: list[tuple[nn.Module, str, Any]] = [
            (parent, name, child)
            for parent in network.modules()
            for name, child in parent.named_children()
            if hasattr(child, "lora_A")
        ]
        self._merged_layers: list[nn.Linear] = []
        self._is_current = False

    def invalidate(self) -> None:
        """Record that the LoRA's weights have changed."""
        self._is_current = False

    def release(self) -> None:
        """Free the merged weights. No CUDA graph that reads them may be replayed afterwards."""
        self._merged_layers, self._is_current = [], False

    @contextmanager
    def apply(self) -> Generator[None]:
        """Within the context, the network uses the merged layers."""
        if not self._is_current:
            self._merge_weights()
        for (parent, name, _), merged in zip(self._layers, self._merged_layers, strict=True):
            parent.add_module(name, merged)
        try:
            yield
        finally:
            for parent, name, layer in self._layers:
                parent.add_module(name, layer)

    @torch.no_grad()
    def _merge_weights(self) -> None:
        """Update the merged weights in place, because CUDA graphs record their addresses."""
        if not self._merged_layers:
            self._merged_layers = [_copy_linear(layer.base_layer) for *_, layer in self._layers]
        for (*_, layer), merged in zip(self._layers, self._merged_layers, strict=True):
            (adapter_name,) = layer.active_adapters
            update = layer.lora_B[adapter_name].weight @ layer.lora_A[adapter_name].weight
            scale = layer.scaling[adapter_name]
            torch.add(layer.base_layer.weight, update, alpha=scale, out=merged.weight)
        self._is_current = True


def _copy_linear(layer: nn.Linear) -> nn.Linear:
    """Return a layer that shares the bias of `layer`, with an uninitialized weight."""
    copy = nn.Linear(layer.in_features, layer.out_features, device="meta")
    copy.weight = nn.Parameter(torch.empty_like(layer.weight), requires_grad=False)
    copy.bias = layer.bias
    return copy
