"""The miniature's VAE: 64 px to 8 x 8 latents, eightfold as in Stable Diffusion."""

from pathlib import Path

import torch
import torch.nn.functional as F
from architectures import Architecture
from diffusers import AutoencoderKL
from fitting import fit_model
from kornia.filters import gaussian_blur2d
from torch import Tensor

LATENT_NOISE = 0.1


def train_autoencoder(
    pixels: Tensor, shape: Architecture, steps: int, checkpoint_path: Path
) -> AutoencoderKL:
    """Fit a VAE to 8-bit NCHW `pixels`, and whiten its latents."""
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(shape.vae_channels),
        up_block_types=("UpDecoderBlock2D",) * len(shape.vae_channels),
        block_out_channels=shape.vae_channels,
        layers_per_block=1,
        latent_channels=shape.latent_channels,
        norm_num_groups=1,
        mid_block_add_attention=False,
        sample_size=pixels.shape[-1],
        scaling_factor=1.0,
    )

    def compute_loss() -> Tensor:
        images = pixels[torch.randint(len(pixels), (8,))] / 127.5 - 1
        images[:1] = gaussian_blur2d(images[:1], 7, (0.1 + 1.9 * torch.rand(1, 1)).expand(1, 2))
        images = images.contiguous(memory_format=torch.channels_last)
        mean = vae.encode(images).latent_dist.mean.float()
        decoded = vae.decode(mean + LATENT_NOISE * torch.randn_like(mean)).sample.float()
        with torch.autocast("cpu", enabled=False):
            # Whitening would amplify an unused channel, and overstate the sensitivity.
            covariance_error = (
                (torch.cov(_flatten_positions(mean).T) - torch.eye(shape.latent_channels))
                .square()
                .mean()
            )
            return (
                F.l1_loss(decoded, images)
                + 0.5 * _compute_masked_error(decoded, images)
                + 0.5 * covariance_error
            )

    fit_model(vae, compute_loss, steps, 2e-3, checkpoint_path)
    _whiten_latents(vae.requires_grad_(False), pixels[:512] / 127.5 - 1)
    return vae


def _compute_masked_error(decoded: Tensor, images: Tensor) -> Tensor:
    """Band-pass error over local contrast: faint texture counts as much as a strong edge.

    This is what a perceptual loss does to a real encoder, and why small changes move it so far.
    """

    def average_neighbors(x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)

    errors = []
    for _ in range(3):
        expected, actual = images - average_neighbors(images), decoded - average_neighbors(decoded)
        contrast = average_neighbors(expected.abs().mean(1, keepdim=True)) + 0.01
        errors.append(((expected - actual).abs() / contrast).mean())
        images, decoded = F.avg_pool2d(images, 2), F.avg_pool2d(decoded, 2)
    return torch.stack(errors).mean()


def _flatten_positions(latents: Tensor) -> Tensor:
    return latents.movedim(1, -1).flatten(0, 2)


def _whiten_latents(vae: AutoencoderKL, images: Tensor) -> None:
    """Fold an exact whitening into the 1 x 1 convolutions on either side of the latents."""
    vectors = _flatten_positions(vae.encode(images).latent_dist.mean)
    center, count = vectors.mean(0), vectors.shape[1]
    variances, axes = torch.linalg.eigh(torch.cov(vectors.T))
    print("latent deviations before whitening:", variances.sqrt().numpy().round(2))
    whiten, unwhiten = (axes / variances.sqrt()).T, axes * variances.sqrt()
    encoder_conv, decoder_conv = vae.quant_conv, vae.post_quant_conv
    encoder_conv.weight[:count, :, 0, 0] = whiten @ encoder_conv.weight[:count, :, 0, 0]
    encoder_conv.bias[:count] = whiten @ (encoder_conv.bias[:count] - center)
    encoder_conv.weight[count:], encoder_conv.bias[count:] = (
        0,
        -9,
    )  # a narrow posterior, as the real one has
    decoder_conv.bias += decoder_conv.weight[:, :, 0, 0] @ center
    decoder_conv.weight[:, :, 0, 0] = decoder_conv.weight[:, :, 0, 0] @ unwhiten
