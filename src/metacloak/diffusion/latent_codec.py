"""One interface to diffusers' autoencoder classes, with the normalization of their pipelines."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metacloak.diffusion.latent_format import VIDEO_CLASSES, LatentFormat
from metacloak.diffusion.single_frame import encode_single_frames

_MIN_LOG_VARIANCE = -30.0
"""diffusers' lower limit. It is also the log-variance of an encoder without a posterior."""


class LatentCodec:
    """Normalized latents are `(latents - shift) * scale`. Images are NCHW in [-1, 1]."""

    def __init__(self, vae: Any, device: torch.device) -> None:
        """`vae` is a diffusers autoencoder on `device`."""
        config, class_name = vae.config, type(vae).__name__
        self.latent_format = LatentFormat.from_config({**config, "_class_name": class_name})
        self._vae, self._is_video, self._patch_size = vae, class_name in VIDEO_CLASSES, 1
        self._shift: Tensor | float = config.get("shift_factor") or 0.0
        self._scale: Tensor | float = float(self.latent_format.scaling_factor)
        if class_name == "AutoencoderKLFlux2":
            self._patch_size = config.patch_size[0]
            self._shift = vae.bn.running_mean.float().view(-1, 1, 1)
            variance = vae.bn.running_var.float().view(-1, 1, 1)
            self._scale = (variance + config.batch_norm_eps).rsqrt()
        elif config.get("latents_mean") and config.get("latents_std"):
            statistics = torch.tensor([config.latents_mean, config.latents_std], device=device)
            self._shift, deviation = statistics[..., None, None]
            self._scale = self._scale / deviation

    def encode(self, images: Tensor) -> Tensor:
        """Return the unnormalized mean and standard deviation for `images`, stacked on axis 1."""
        images = images.to(self._vae.dtype)
        if self._is_video:
            output = encode_single_frames(self._vae, images)
        else:
            output = self._vae.encode(images)[0]
        if isinstance(output, Tensor):
            mean, log_variance = output, torch.full_like(output, _MIN_LOG_VARIANCE)
        else:
            mean, log_variance = output.mean, output.logvar
        moments = torch.stack([mean.float(), (log_variance.float() / 2).exp()], 1)
        if self._is_video:
            return moments.squeeze(3)
        return F.pixel_unshuffle(moments, self._patch_size) if self._patch_size > 1 else moments

    def normalize(self, moments: Tensor) -> Tensor:
        """Return the result of `encode` at the scale that the denoiser is trained on."""
        if self.latent_format.is_shifted:
            moments = torch.stack([moments[:, 0] - self._shift, moments[:, 1]], 1)
        return moments * self._scale

    def decode(self, latents: Tensor) -> Tensor:
        """Return the images for the normalized `latents`."""
        latents = (latents / self._scale + self._shift).to(self._vae.dtype)
        if self._patch_size > 1:
            latents = F.pixel_shuffle(latents, self._patch_size)
        images: Tensor = self._vae.decode(latents[:, :, None] if self._is_video else latents).sample
        return (images.squeeze(2) if self._is_video else images).float()
