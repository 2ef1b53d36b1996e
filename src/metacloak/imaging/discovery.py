"""Expand the inputs of a command into validated images and a list of skipped entries."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from PIL import Image

from metacloak.errors import InputError
from metacloak.files import StrPath, check_inputs_outside_output, normalize_filename
from metacloak.imaging.formats import RAW, VIDEO, identify_format
from metacloak.imaging.reader import InputImage, TransparentImageError, UnreadableImageError


@runtime_checkable
class ImageArray(Protocol):
    """A NumPy array or a torch tensor that holds one image or a batch of images."""

    def __array__(self) -> Any: ...


ImageSource = StrPath | Image.Image
ImageSources = ImageSource | ImageArray | Iterable[ImageSource | ImageArray]

ICLOUD_REASON = "not downloaded from iCloud"


def _make_suffixes(extensions: str) -> set[str]:
    return {f".{extension}" for extension in extensions.split()}


_IMAGE_SUFFIXES = _make_suffixes(
    "jpg jpeg jpe jfif mpo png apng webp avif heic heif hif tif tiff gif bmp jp2 j2k "
    "jxl psd xcf exr hdr tga ppm pgm"  # unsupported formats are rejected, not skipped
)
_VIDEO_SUFFIXES = _make_suffixes("mov mp4 m4v mp avi mkv webm 3gp mts m2ts mpg mpeg wmv")
_RAW_SUFFIXES = _make_suffixes(
    "dng raw cr2 cr3 crw nef nrw arw sr2 srf raf orf rw2 rwl pef srw x3f 3fr iiq "
    "dcr erf fff gpr kdc mef mos mrw"
)
_SIDECAR_SUFFIXES = _make_suffixes("aae xmp json pp3 dop")
_SYSTEM_FILENAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_ICLOUD_SUFFIX = ".icloud"


@dataclass(frozen=True)
class Skipped:
    """A file or directory among the inputs that is not protected."""

    path: Path
    reason: str


@dataclass
class ImageSet:
    """The images of one subject. `paths[i]` is the file of `images[i]`, or None if it has none."""

    images: list[InputImage] = field(default_factory=list)
    paths: list[Path | None] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


class NoImagesError(InputError):
    """The inputs hold no image.

    Attributes:
        skipped: The entries that they hold instead, except sidecar and system files.
    """

    def __init__(
        self, message: str, *, hint: str | None = None, skipped: Sequence[Skipped] = ()
    ) -> None:
        super().__init__(message, hint=hint)
        self.skipped = list(skipped)


def normalize_sources(sources: ImageSources) -> list[ImageSource]:
    """Return `sources` as a list of paths and PIL images. An array gives one image per row."""
    is_single = isinstance(sources, str | bytes | os.PathLike | Image.Image | ImageArray)
    items = sources if isinstance(sources, Iterable) and not is_single else [sources]
    normalized: list[ImageSource] = []
    for item in items:
        if isinstance(item, str | os.PathLike | Image.Image):
            normalized.append(item)
        elif isinstance(item, ImageArray):
            from metacloak.imaging.arrays import convert_array_to_images  # imports NumPy

            normalized += convert_array_to_images(item)
        else:
            raise InputError(
                f"Cannot read an input of type {type(item).__name__}.",
                hint="Pass a path, a PIL image, a NumPy array, a torch tensor, or a list of these.",
            )
    return normalized


def read_image_set(sources: ImageSources, output_directory: Path | None = None) -> ImageSet:
    """Validate each image in `sources` by decoding it once.

    Args:
        sources: Files, directories, PIL images or arrays. Subdirectories are skipped.
        output_directory: A directory that is ignored where it lies inside a source.

    Raises:
        UnreadableImageError: If one image cannot be read.
        InputError: If several cannot be read, with a line for each.
        NoImagesError: If `sources` hold no image.
    """
    image_set, errors, first_paths = ImageSet(), list[UnreadableImageError](), dict[str, Path]()
    for entry in _expand_sources(normalize_sources(sources), output_directory):
        if isinstance(entry, Skipped):
            image_set.skipped.append(entry)
            continue
        path = entry if isinstance(entry, Path) else None
        if path:
            real_path = os.path.realpath(path)
            if real_path in first_paths:
                first_path = first_paths[real_path]
                if path.name != first_path.name:
                    image_set.skipped.append(Skipped(path, f"the same file as {first_path}"))
                continue
            first_paths[real_path] = path
        name = str(path or f"image-{len(image_set.paths) + 1}")
        try:
            image_set.images.append(InputImage(entry, name))
        except UnreadableImageError as error:
            if path and isinstance(error, TransparentImageError):
                image_set.skipped.append(Skipped(path, "fully transparent image"))
                continue
            errors.append(error)
        image_set.paths.append(path)
    if len(errors) == 1:
        raise errors[0]
    if errors:
        raise InputError("\n".join(map(str, errors))) from ExceptionGroup("unreadable", errors)
    if not image_set.images:
        raise _make_no_images_error(image_set.skipped)
    return image_set


def read_labeled_image_set(sources: ImageSources, role: str) -> ImageSet:
    """Call `read_image_set` on `sources`, and name their `role`, such as `clean`, in any error."""
    try:
        return read_image_set(sources)
    except InputError as error:
        error.message = f"Among the {role} photos: {error.message}"
        if isinstance(error, NoImagesError):
            error.hint = None  # it recommends parameters of `protect`
        raise


def list_image_paths(directory: Path) -> list[Path]:
    """Return the files in `directory` that `read_image_set` would decode, without decoding them."""
    return [entry for entry in _expand_sources([directory], None) if isinstance(entry, Path)]


def list_icloud_placeholders(directory: Path) -> list[Skipped]:
    """Return the files in `directory` that `list_image_paths` omits because iCloud holds them."""
    entries = _expand_sources([directory], None)
    return [e for e in entries if isinstance(e, Skipped) and e.reason == ICLOUD_REASON]


def find_subject_directories(
    directories: StrPath | Iterable[StrPath], output_directory: Path | None = None
) -> tuple[dict[str, Path], list[Skipped]]:
    """Return each subject's directory by name, and the files that are skipped beside them.

    Args:
        directories: One directory for each subject, or a single one with a subdirectory for each.
        output_directory: A subdirectory that is not a subject's.
    """
    names = [directories] if isinstance(directories, str | os.PathLike) else directories
    paths = [Path(name).expanduser() for name in names]
    for path in paths:
        if not path.is_dir():
            raise InputError(f"{path} is not a directory. Each subject needs one.")
    skipped: list[Skipped] = []
    if len(paths) == 1:
        paths, skipped = _split_parent_directory(paths[0], output_directory)
    paths_by_name = {Path(os.path.abspath(path)).name: path for path in paths}  # noqa: PTH100
    if len({normalize_filename(name) for name in paths_by_name}) < len(paths):
        raise InputError("Two subjects' directories have the same name.", hint="Rename one.")
    return paths_by_name, skipped


def _split_parent_directory(
    directory: Path, output_directory: Path | None
) -> tuple[list[Path], list[Skipped]]:
    """Return the subdirectories and skipped files of `directory`; without any, itself."""
    entries = list(_expand_sources([directory], output_directory))
    skipped = [entry for entry in entries if isinstance(entry, Skipped)]
    subdirectories = [
        entry.path for entry in skipped if entry.path.is_dir() and entry.path.name != "__MACOSX"
    ]
    if not subdirectories:
        return [directory], []
    for entry in entries:
        if isinstance(entry, Path):
            raise InputError(f"{entry} is in no subject's directory.", hint="Move it into one.")
    return subdirectories, [entry for entry in skipped if not entry.path.is_dir()]


def _make_no_images_error(skipped: Sequence[Skipped]) -> NoImagesError:
    lines = [f"Not protected: {entry.path} ({entry.reason})" for entry in skipped]
    hint = None
    if any(entry.path.is_dir() for entry in skipped):
        hint = (
            "Include subdirectories with `recursive=True`, or protect each as its own subject "
            "with `protect_subjects`."
        )
    return NoImagesError("\n".join(["No photos were found.", *lines]), hint=hint, skipped=skipped)


def _expand_sources(
    sources: Iterable[ImageSource], output_directory: Path | None
) -> Iterator[Path | Image.Image | Skipped]:
    for source in sources:
        if isinstance(source, Image.Image):
            filename = getattr(source, "filename", "")
            if output_directory and filename:
                check_inputs_outside_output(output_directory, [Path(os.fsdecode(filename))])
            yield source
            continue
        if source == "":
            raise InputError("An input's name is empty.")
        path = Path(source).expanduser()
        if path.is_dir():
            yield from _expand_directory(path, output_directory)
        else:
            yield from _classify_path(path, is_explicit=True)


def _expand_directory(directory: Path, output_directory: Path | None) -> Iterator[Path | Skipped]:
    real_output_path = output_directory and os.path.realpath(output_directory)
    for path in sorted(directory.iterdir()):
        is_hidden = path.name.startswith(".") and path.suffix != _ICLOUD_SUFFIX
        if not is_hidden and os.path.realpath(path) != real_output_path:
            yield from _classify_path(path, is_explicit=False)
        elif path.is_file() and identify_format(path):
            yield Skipped(path, "hidden file")


def _classify_path(path: Path, is_explicit: bool) -> Iterator[Path | Skipped]:
    """Yield `path` if it must be decoded, or why it is skipped. Content overrides the extension.

    `is_explicit` is whether the caller named this file, rather than its directory.
    """
    suffix = re.split("[_:?]", path.suffix.lower())[0]  # a browser saves `.jpg_large`
    file_format = identify_format(path) if path.is_file() else None
    if not path.exists():
        placeholder = path.parent / f".{path.name}{_ICLOUD_SUFFIX}"
        yield Skipped(placeholder, ICLOUD_REASON) if os.path.lexists(placeholder) else path
    elif path.is_dir():
        yield Skipped(path, "subfolder")
    elif not path.is_file():
        yield Skipped(path, "not a regular file")
    elif file_format is None and suffix == _ICLOUD_SUFFIX:
        yield Skipped(path, ICLOUD_REASON)
    elif file_format == VIDEO or (file_format is None and suffix in _VIDEO_SUFFIXES):
        yield Skipped(path, VIDEO)
    elif file_format == RAW or (file_format in (None, "TIFF") and suffix in _RAW_SUFFIXES):
        yield Skipped(path, RAW)  # most RAW formats are TIFF containers
    elif file_format is None and (
        suffix in _SIDECAR_SUFFIXES or path.name.lower() in _SYSTEM_FILENAMES
    ):
        return
    elif is_explicit or file_format or suffix in _IMAGE_SUFFIXES:
        yield path
    else:
        yield Skipped(path, "not a photo")
