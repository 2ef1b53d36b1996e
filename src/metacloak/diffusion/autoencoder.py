"""An autoencoder on a device. Objectives that use only the encoder need no other network."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from metacloak.diffusion.devices import choose_layout, choose_micro_batch
from metacloak.diffusion.gradients import GradientRunner
from metacloak.diffusion.latent_codec import LatentCodec
from metacloak.diffusion.latent_format import LatentFormat


@dataclass(frozen=True)
class ModelMetadata:
    """The properties of a model that are not in its configs."""

    name: str
    fingerprint: str
    """Changes whenever the model's files do."""
    miniature: bool = False
    learning_rate_scale: float = 1.0
    token_table_scale: float = 1.0
    """A further factor on the learning rate of the token embeddings, in full fine-tuning."""


@dataclass(kw_only=True)
class Autoencoder:
    """Maps NCHW images in [0, 1] to latents, normalized as its pipeline does, and back."""

    metadata: ModelMetadata
    vae: Any
    """The diffusers network."""
    resolution: int
    """The side length of training images, in pixels."""
    device: torch.device
    dtype: torch.dtype
    """The data type of computation. Arguments and results are float32."""
    stores_half_activations: bool = False
    """Whether `encode` keeps float32 activations as bfloat16 for its backward pass."""
    gradient_runner: GradientRunner = field(init=False)
    latent_format: LatentFormat = field(init=False)
    _codec: LatentCodec = field(init=False)

    def __post_init__(self) -> None:
        self._codec = LatentCodec(self.vae, self.device)
        self.latent_format = self._codec.latent_format
        micro_batch_size = self.choose_micro_batch(self.device)
        self.gradient_runner = GradientRunner(
            self.device, self.dtype, micro_batch_size, self._enable_checkpointing
        )

    @property
    def networks(self) -> list[nn.Module]:
        """Every network that has weights."""
        return [self.vae]

    @property
    def vae_scale_factor(self) -> int:
        """The side length of one latent position, in pixels."""
        return self.latent_format.stride

    def choose_micro_batch(self, device: torch.device, reserved_bytes: int = 0) -> int:
        """Return the images in one pass on `device`, with `reserved_bytes` not yet allocated."""
        has_unet = len(self.networks) > 1
        return choose_micro_batch(
            device, self.resolution, reserved_bytes, dtype=self.dtype, has_unet=has_unet
        )

    def encode(self, images: Tensor) -> Tensor:
        """Return the posterior's mean and standard deviation for `images`, stacked on axis 1."""
        hooks = saved_tensors_hooks(_pack_activation, _unpack_activation)
        with hooks if self.stores_half_activations else nullcontext():
            moments = self._codec.encode(self._move_input(2 * images - 1))
        return self._codec.normalize(moments)

    @torch.no_grad()
    def encode_frame(self, image: Tensor) -> Tensor:
        """Return the posterior mean of the CHW `image`, whose short side becomes `resolution`.

        A long image is encoded in nearly square tiles, so memory does not grow with its length.
        """
        stride, sides = self.vae_scale_factor, image.shape[1:]
        latent_size = [round(side * self.resolution / min(sides) / stride) for side in sides]
        size = [stride * side for side in latent_size]
        resized = F.interpolate(image[None], size, mode="bilinear", antialias=True)
        long_side = max(latent_size)
        long_axis = 2 + latent_size.index(long_side)
        tile_count = round(long_side / min(latent_size))
        bounds = [stride * (long_side * index // tile_count) for index in range(1, tile_count)]
        tiles = resized.tensor_split(bounds, long_axis)
        return torch.cat([self.encode(tile)[:, 0] for tile in tiles], long_axis)[0]

    def decode(self, latents: Tensor) -> Tensor:
        """Return the images for `latents`, which have the scale of `encode`. Not clamped."""
        return self._codec.decode(self._move_input(latents)) / 2 + 0.5

    def _enable_checkpointing(self) -> None:
        if self.vae._supports_gradient_checkpointing:
            self.vae.enable_gradient_checkpointing()

    def _move_input(self, batch: Tensor) -> Tensor:
        return batch.to(self.device).contiguous(memory_format=choose_layout(self.device))


def _pack_activation(tensor: Tensor) -> Tensor:
    """Halve a feature map. Weights and normalization statistics keep their precision."""
    is_feature_map = tensor.requires_grad and tensor.ndim >= 4
    return tensor.detach().bfloat16() if is_feature_map else tensor.detach()


def _unpack_activation(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
