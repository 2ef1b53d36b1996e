"""The purifier that encodes and decodes an image with a VAE other than the attacker's."""

import torch
from PIL import Image
from torch import Generator, Tensor

from metacloak.config.adaptation import is_miniature
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.diffusion.loading import get_model_revision
from metacloak.diffusion.model_directory import is_xl
from metacloak.diffusion.model_files import open_model_files, select_no_parts
from metacloak.errors import NotFiniteError
from metacloak.imaging.transforms import image_to_tensor, resize_short_side, tensor_to_image
from metacloak.purifiers.context import PurifierContext
from metacloak.purifiers.tiles import apply_in_tiles

TILE_SIZE = 1024


def apply_autoencoder(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Reconstruct `image` at the training size."""
    assert context.autoencoder is not None
    return reconstruct_image(resize_short_side(image, context.resolution), context.autoencoder)


@torch.no_grad()
def reconstruct_image(image: Image.Image, autoencoder: Autoencoder) -> Image.Image:
    """Return `image` at its own size, decoded by `autoencoder` from the posterior mean."""

    def reconstruct_batch(batch: Tensor) -> Tensor:
        return autoencoder.decode(autoencoder.encode(batch)[:, 0])

    pixels = image_to_tensor(image.convert("RGB"))
    decoded = apply_in_tiles(reconstruct_batch, pixels, TILE_SIZE, autoencoder.vae_scale_factor)
    if not decoded.isfinite().all():
        raise NotFiniteError(
            f"The VAE {autoencoder.metadata.name!r} returned NaN or infinite values in "
            f"{autoencoder.dtype} on {autoencoder.device}."
        )
    return tensor_to_image(decoded.clamp(0, 1))


def choose_other_autoencoder(model_name: str) -> str:
    """Return the name of a VAE whose encoder differs from that of the model `model_name`."""
    if is_miniature(model_name):
        is_second = get_model_revision(model_name) == get_model_revision("mini2")
        return "mini" if is_second else "mini2"
    with open_model_files(model_name, select_no_parts) as files:
        return "sd-vae" if is_xl(files.directory) else "sdxl-vae"
