"""A full-size pipeline whose tensors have shapes and no values, and a counter of live tensors."""

import weakref

import torch
from diffusers import DDIMScheduler
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from metacloak.diffusion.architectures import ARCHITECTURES
from metacloak.diffusion.autoencoder import ModelMetadata
from metacloak.diffusion.model import LatentDiffusionModel
from metacloak.diffusion.model_directory import build_random_network


class PeakMemoryCounter(TorchDispatchMode):
    """Tracks the peak size of the storages that are created within the context.

    A fake scalar reads as true, so that checks for finite values pass.
    """

    def __init__(self, existing_tensors):
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self._storages = weakref.WeakSet(tensor.untyped_storage() for tensor in existing_tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return True if args[0].dtype == torch.bool else 1
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.untyped_storage() not in self._storages:
                storage = leaf.untyped_storage()
                self._storages.add(storage)
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return result

    def _add_bytes(self, byte_count):
        self.live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def build_fake_stable_diffusion(dtype):
    """Return Stable Diffusion 1.5 with fake weights of `dtype` on the CPU, and no tokenizer."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    networks = {
        part: _build_fake_network(part, config, dtype, mode)
        for part, config in ARCHITECTURES["sd15"].items()
    }
    return LatentDiffusionModel(
        metadata=ModelMetadata("sd15", ""),
        resolution=512,
        device=torch.device("cpu"),
        dtype=dtype,
        scheduler=DDIMScheduler(),
        tokenizer=None,
        **networks,
    )


def _build_fake_network(part, config, dtype, mode):
    with torch.device("meta"):
        network = build_random_network(part, config)
    torch.nn.Module.to(network, dtype).to(memory_format=torch.channels_last)
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            with mode:
                fake = torch.empty_strided(weight.shape, weight.stride(), dtype=dtype)
                setattr(module, name, torch.nn.Parameter(fake, requires_grad=False))
    return network
