"""Read one subject's images, and compute the digests that identify them and their config."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from metacloak.cache import compute_digest, get_file_signatures
from metacloak.config.objectives import IDENTITY
from metacloak.config.settings import Settings
from metacloak.errors import InputError
from metacloak.files import check_inputs_outside_output
from metacloak.imaging.directories import walk_directories
from metacloak.imaging.discovery import (
    ImageSet,
    ImageSource,
    ImageSources,
    Skipped,
    normalize_sources,
    read_image_set,
    read_labeled_image_set,
)
from metacloak.imaging.metadata import MAX_XMP_BYTES, build_xmp
from metacloak.imaging.reader import InputImage
from metacloak.imaging.rights import Rights, read_rights
from metacloak.imaging.writer import FORMATS, ImageFormat, get_output_format
from metacloak.progress import Operation
from metacloak.protection.config import CloakConfig, ProtectConfig
from metacloak.protection.run_progress import RunProgress


class PlannedImage(NamedTuple):
    """One input of a job."""

    image: InputImage
    """Resized and flattened for the output format."""
    source: Path | None
    pixel_digest: str
    """The digest of the full-size original. Inputs that share it get one cloak."""
    rights: Rights
    subdirectory: Path
    """Relative to the input directory, and mirrored in the output directory."""


class ConfigDigests(NamedTuple):
    """Digests of all that a cloak depends on, except its own image."""

    pixel_digest: str
    """With the references identified by their pixels."""
    file_digest: str
    """With the references identified by their files, as in run names and legacy records."""

    def compute_pixel_origin(self, item: PlannedImage) -> str:
        """Return the `OutputRecord.pixel_origin` of a cloak of `item`."""
        return compute_digest(self.pixel_digest, item.pixel_digest)

    def compute_file_origin(self, image_digest: str) -> str:
        """Return the `OutputRecord.origin` of a cloak of the file with `image_digest`."""
        return compute_digest(self.file_digest, image_digest)


class AcceptedConfig(NamedTuple):
    """A config whose cloaks a job reuses."""

    digests: ConfigDigests
    lossless_digests: ConfigDigests
    """`digests` for PNG output, from which every other format can be encoded."""


@dataclass(frozen=True)
class ProtectionJob:
    """One subject's inputs and config."""

    config: CloakConfig
    overwrite: bool
    items: list[PlannedImage]
    skipped: list[Skipped]
    references: list[InputImage]
    accepted_configs: list[AcceptedConfig]
    """`config`, and then its earlier version if the preset has changed and `overwrite` is off."""

    @property
    def digests(self) -> ConfigDigests:
        return self.accepted_configs[0].digests

    @property
    def output_format(self) -> ImageFormat:
        return get_output_format(self.config.settings.format, self.config.settings.quality)


def read_job(
    inputs: ImageSources, output_root: Path | None, config: ProtectConfig, progress: RunProgress
) -> Operation[ProtectionJob]:
    """Read and validate a subject's images.

    Args:
        inputs: Files, directories or images in memory.
        output_root: A directory that is ignored where it lies inside `inputs`.
        config: The keywords of `protect`.
        progress: Receives one reading step for each image.
    """
    cloak_config, sources = config.cloak, normalize_sources(inputs)
    subdirectories: dict[Path, Path] = {}
    if config.recursive:
        image_set, subdirectories = _read_tree(sources, output_root)
    else:
        image_set = read_image_set(sources, output_root)
    pil_images = (source for source in sources if isinstance(source, Image.Image))
    output_format = FORMATS[cloak_config.settings.format]
    items = []
    for image, path in zip(image_set.images, image_set.paths, strict=True):
        rights: Rights = {}
        if not config.strip_metadata:
            rights = _read_valid_rights(image.content if path else next(pil_images), image.name)
        resized = image.prepare_for_output(cloak_config.max_size, output_format)
        pixel_digest = compute_digest(image.load_pixels())
        subdirectory = subdirectories.get(path.parent, Path()) if path else Path()
        items.append(PlannedImage(resized, path, pixel_digest, rights, subdirectory))
        yield progress.advance_setup("reading", len(image_set.images))
    references = _read_references(config.reference, output_root)
    accepted_configs = [_compute_config_digests(cloak_config, references)]
    previous_config = None if config.overwrite else config.build_previous_cloak_config()
    if previous_config:
        accepted_configs.append(_compute_config_digests(previous_config, references))
    return ProtectionJob(
        cloak_config,
        config.overwrite,
        items,
        image_set.skipped,
        references,
        accepted_configs,
    )


def list_network_names(config: CloakConfig) -> list[str]:
    """Return the names of the networks whose weights a cloak with `config` depends on."""
    settings, names = config.settings, list(config.model_names)
    if settings.vae:
        names.append(settings.vae)
    if IDENTITY in settings.terms:
        names.append(settings.face_model)
    return names


def get_model_signature(model_name: str) -> object:
    """Return a value that changes with the files of `model_name`, if it is a local path."""
    path = Path(model_name).expanduser()
    if not path.exists():
        return model_name
    return get_file_signatures(filter(Path.is_file, [path, *path.glob("*/*"), *path.glob("*")]))


def _read_valid_rights(source: bytes | Image.Image, image_name: str) -> Rights:
    rights = read_rights(source)
    if len(build_xmp(rights)) > MAX_XMP_BYTES:
        raise InputError(
            f"The rights metadata of {image_name} exceeds {MAX_XMP_BYTES} bytes.",
            hint="Shorten it, or pass `strip_metadata=True`.",
        )
    return rights


def _read_tree(
    sources: Sequence[ImageSource], output_root: Path | None
) -> tuple[ImageSet, dict[Path, Path]]:
    """Return the images at any depth, and each directory's path relative to its input."""
    subdirectories: dict[Path, Path] = {}
    expanded_sources: list[ImageSource] = []
    for source in sources:
        root = None if isinstance(source, Image.Image) or not source else Path(source).expanduser()
        if root is None or not root.is_dir():
            expanded_sources.append(source)
            continue
        for directory in walk_directories(root, output_root):
            subdirectories.setdefault(directory, directory.relative_to(root))
            expanded_sources.append(directory)
    tree = read_image_set(expanded_sources, output_root)
    image_set = ImageSet(skipped=[entry for entry in tree.skipped if not entry.path.is_dir()])
    for image, path in zip(tree.images, tree.paths, strict=True):
        if path and image.is_cloaked and subdirectories.get(path.parent, Path()).parts:
            image_set.skipped.append(Skipped(path, "the output of an earlier run"))
        else:
            image_set.images.append(image)
            image_set.paths.append(path)
    if not image_set.images:
        raise InputError("No photos were found, except the outputs of an earlier run.")
    return image_set, subdirectories


def _read_references(sources: ImageSources | None, output_root: Path | None) -> list[InputImage]:
    if sources is None:
        return []
    image_set = read_labeled_image_set(sources, "reference")
    if output_root:
        check_inputs_outside_output(output_root, filter(None, image_set.paths))
    for image in image_set.images:
        if image.is_cloaked:
            raise InputError(f"`reference` must be clean, but {image.name} is cloaked.")
    return image_set.images


def _compute_config_digests(
    config: CloakConfig, references: Sequence[InputImage]
) -> AcceptedConfig:
    """Return the digests of `config`, and of `config` with PNG output."""
    pixel_digests = [compute_digest(image.load_pixels()) for image in references]
    file_digests = [image.digest for image in references]
    model_signatures = [get_model_signature(name) for name in list_network_names(config)]

    def compute_digests(settings: Settings) -> ConfigDigests:
        key_fields = replace(config, settings=settings).get_cache_key_fields()
        return ConfigDigests(
            compute_digest(key_fields, model_signatures, *pixel_digests),
            compute_digest(key_fields, model_signatures, *file_digests),
        )

    png_overrides = {name: Settings.model_fields[name].default for name in ("format", "quality")}
    png_settings = config.settings.apply_overrides(png_overrides)
    return AcceptedConfig(compute_digests(config.settings), compute_digests(png_settings))
