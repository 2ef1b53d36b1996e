"""Check from pixels alone that a protected image carries a perturbation of its original."""

from functools import reduce

from PIL import Image, ImageChops, ImageStat

from metacloak.imaging.writer import ImageFormat

MIN_CHANGED_PIXELS = 256
MIN_CHANGED_FRACTION = 0.005
"""Of the visible pixels. It replaces `MIN_CHANGED_PIXELS` where it gives a smaller count."""
_MAX_THUMBNAIL_RMS = 20
"""Grey levels by which two thumbnails may differ. Downscaling averages a cloak out."""


def has_perturbation(original: Image.Image, protected: Image.Image) -> bool:
    """Return whether enough pixels of `protected` differ from `original`.

    The threshold is low, because a cloak may cover only a small face.
    """
    visible_count = original.width * original.height
    if original.has_transparency_data:
        visible_count -= original.getchannel("A").histogram()[0]
    changed_count = sum(_compute_difference(original, protected).histogram()[1:])
    return changed_count >= min(MIN_CHANGED_PIXELS, MIN_CHANGED_FRACTION * visible_count)


def has_encoded_perturbation(
    original: Image.Image, content: bytes, output_format: ImageFormat
) -> bool:
    """Return whether the file `content` differs from `original` encoded in `output_format`."""
    return has_perturbation(
        output_format.encode_and_decode(original), output_format.decode(content)
    )


def is_same_image(first: Image.Image, second: Image.Image) -> bool:
    """Return whether `first` and `second` show one image, whatever their sizes and cloaks."""
    thumbnails = [
        image.convert("RGB").resize((8, 8), Image.Resampling.BOX) for image in (first, second)
    ]
    return max(ImageStat.Stat(ImageChops.difference(*thumbnails)).rms) <= _MAX_THUMBNAIL_RMS


def _compute_difference(original: Image.Image, protected: Image.Image) -> Image.Image:
    difference = ImageChops.difference(original.convert("RGB"), protected.convert("RGB"))
    return reduce(ImageChops.lighter, difference.split())
