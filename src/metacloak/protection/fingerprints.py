"""The identifier in an output's metadata, by which it is recognized without its record."""

from metacloak.cache import compute_digest
from metacloak.imaging.containers import extract_image_data
from metacloak.protection.output_records import OutputRecord

_DIGEST_LENGTH = 16


def make_cloak_id(content: bytes) -> str:
    """Return a digest of the image data in the file `content`, without its metadata."""
    return compute_digest(extract_image_data(content))[:_DIGEST_LENGTH]


def make_fingerprint(content: bytes, record: OutputRecord) -> str:
    """Return the fingerprint of the file `content`, which `record` describes.

    It reveals nothing without the original's exact pixels, and does not match edited pixels.
    """
    data_digest = make_cloak_id(content)
    tags = [make_tag(data_digest, key) for key in (record.pixel_digest, record.pixel_origin)]
    return "-".join([record.cloak_id or data_digest, *tags])


def make_tag(data_digest: str, key: str | None) -> str:
    """Return the part of a fingerprint that binds `key` to the image data with `data_digest`."""
    return compute_digest(key, data_digest)[:_DIGEST_LENGTH]
