"""Convert any pixel mode and color space to 8-bit sRGB."""

import io
from contextlib import suppress

from PIL import Image, ImageCms

from metacloak.imaging.color_space import SRGB_PROFILE, ColorSpace, identify_color_space

_GRAY_MODES = "1", "L", "LA", "La"


def convert_to_srgb(image: Image.Image, content: bytes = b"") -> Image.Image:
    """Return a new L, LA, RGB or RGBA image with no metadata.

    `content` is the file that `image` was opened from, for samples of more than 8 bits.
    """
    space = identify_color_space(image)
    converted = _reduce_to_8_bits(image)
    mode = "L" if converted.mode in _GRAY_MODES else "RGB"
    alpha = None
    if converted.has_transparency_data:
        converted = converted.convert(f"{mode}A")
        alpha = converted.getchannel("A")
    if isinstance(space, ColorSpace):
        import numpy as np  # deferred: `--help` must not import numpy

        from metacloak.imaging.linear_light import convert_samples, read_samples

        samples = read_samples(image, content) or (np.asarray(converted.convert("RGB")), 8)
        converted = convert_samples(*samples, space)
    elif space:
        with suppress(OSError, ValueError):  # reported by `list_color_notices`
            if transform := _build_transform(space, converted.mode):
                converted = transform.apply(converted.convert(transform.input_mode))
    converted = converted.convert(mode)
    converted.info = {}
    if alpha is not None and alpha.getextrema() != (255, 255):
        converted.putalpha(alpha)
    return converted


def list_color_notices(image: Image.Image, name: str) -> list[str]:
    """Describe how `convert_to_srgb` departs from the color space that `image` declares."""
    space = identify_color_space(image)
    if isinstance(space, ColorSpace) and space.is_hdr:
        return [f"{name} is an HDR image ({space.transfer}) and was tone-mapped to sRGB."]
    if isinstance(space, bytes):
        try:
            _build_transform(space, image.mode)
        except OSError, ValueError:
            return [f"{name} has a damaged ICC profile, which was ignored."]
    return []


def is_fully_transparent(image: Image.Image) -> bool:
    """Return whether every pixel of `image` has alpha 0."""
    if not image.has_transparency_data:
        return False
    reduced = _reduce_to_8_bits(image)
    return reduced.convert("LA" if reduced.mode in _GRAY_MODES else "RGBA").getbbox() is None


def _reduce_to_8_bits(image: Image.Image) -> Image.Image:
    if not image.mode.startswith("I;16"):
        return image
    import numpy as np  # deferred: `--help` must not import numpy

    samples = np.asarray(image)
    bit_depth = getattr(image, "tag_v2", {}).get(258, (16,))[0]  # 12 in some TIFFs
    levels = (np.arange(2**16) * 255 / (2**bit_depth - 1)).round().clip(0, 255).astype(np.uint8)
    reduced = Image.fromarray(levels[samples])
    if "transparency" in image.info:
        reduced.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return reduced


def _build_transform(profile: bytes, image_mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is for another color model, as after a conversion from CMYK."""
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = {"GRAY": "L", "RGB ": "RGB", "CMYK": "CMYK"}.get(source.profile.xcolor_space)
    is_gray = image_mode in _GRAY_MODES or image_mode.startswith("I;16")
    applicable = {"L": is_gray, "RGB": image_mode != "CMYK", "CMYK": image_mode == "CMYK"}
    if mode is None or not applicable[mode]:
        return None
    return ImageCms.ImageCmsTransform(source, SRGB_PROFILE, mode, "RGB")
