"""Pass an uploaded image and its equally treated original through an autoencoder."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from metacloak.checking.regions import choose_box, transform_face
from metacloak.checking.treatment import ControlledImage
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.errors import NotFiniteError
from metacloak.faces.face import Face
from metacloak.imaging.transforms import image_to_tensor, resize_short_side, tensor_to_image


class Reconstruction(NamedTuple):
    """One training square of an image and of its control, encoded and decoded."""

    images: ControlledImage
    latent_shift: float
    """The distance of the two posterior means, relative to the norm of the control's."""
    faces: dict[int, Face]
    """The faces that are inside `images`, by their index in the source."""


@torch.no_grad()
def reconstruct_square(
    autoencoder: Autoencoder, source: ControlledImage, faces: Sequence[Face]
) -> Reconstruction:
    """Return one training square of `source` around `faces`, reconstructed by `autoencoder`."""
    side = autoencoder.resolution
    resized_images = [resize_short_side(image, side) for image in source]
    scale = side / min(source.image.size)
    box = choose_box(resized_images[0].size, side, [transform_face(face, scale) for face in faces])
    latents = [
        autoencoder.encode_frame(image_to_tensor(image.crop(box))) for image in resized_images
    ]
    decoded = [autoencoder.decode(latent[None])[0] for latent in latents]
    if not all(pixels.isfinite().all() for pixels in decoded):
        raise NotFiniteError(
            f"The VAE {autoencoder.metadata.name!r} returned NaN or infinite values in "
            f"{autoencoder.dtype} on {autoencoder.device}.",
            hint="Choose another `vae` or `device`.",
        )
    faces_in_box = {}
    for index, face in enumerate(faces):
        moved = transform_face(face, scale, left=box[0], top=box[1])
        if 0 <= moved.x < side and 0 <= moved.y < side:
            faces_in_box[index] = moved
    image, control = (tensor_to_image(pixels.clamp(0, 1)) for pixels in decoded)
    latent_shift = float((latents[0] - latents[1]).norm() / latents[1].norm())
    return Reconstruction(ControlledImage(image, control), latent_shift, faces_in_box)
