"""The public function that checks protected images."""

import os
import time
from pathlib import Path
from typing import Unpack

from metacloak.auditing.pairing import validate_report_directory
from metacloak.checking.config import CheckConfig, CheckOptions
from metacloak.checking.pairing import CheckInputs, pair_images
from metacloak.checking.report import STAGE_DIRECTORY_NAME, remove_previous_report, write_report
from metacloak.checking.results import Check
from metacloak.files import StrPath, ensure_writable, remove_partial_files, use_private_output
from metacloak.imaging.directories import walk_directories
from metacloak.imaging.discovery import (
    ImageSet,
    ImageSources,
    list_icloud_placeholders,
    list_image_paths,
    read_labeled_image_set,
)
from metacloak.progress import Operation, ProgressCallback, ProgressTracker, run_to_completion


def check(
    clean: ImageSources,
    protected: ImageSources,
    output: StrPath,
    *,
    on_progress: ProgressCallback | None = None,
    **options: Unpack[CheckOptions],
) -> Check:
    """Measure what a cloak changes and how much of it survives an upload, without training.

    Args:
        clean: The originals: files, directories or PIL images.
        protected: Their protected copies, or copies of those that were downloaded from a site.
        output: The directory for `check.html`, `check.json` and each photo's measurements, which
            a repeated call reuses.
        on_progress: Called with each `Progress` event.
        **options: The fields of `CheckConfig`.

    Raises:
        MetaCloakError: If an input, an option or a model cannot be used.
    """
    return run_to_completion(run_check(clean, protected, output, options), on_progress)


def run_check(
    clean: ImageSources, protected: ImageSources, output: StrPath, options: CheckOptions
) -> Operation[Check]:
    """Run `check` on `clean`, `protected`, `output` and `options` as a cancelable operation."""
    start_time, config = time.monotonic(), CheckConfig.from_options(options)
    progress = ProgressTracker()
    yield progress.report("reading")
    output_directory = ensure_writable(Path(output).expanduser())
    inputs = _read_inputs(clean, protected, config, output_directory)
    remove_previous_report(output_directory)
    with use_private_output(output_directory, [STAGE_DIRECTORY_NAME]):
        remove_partial_files(output_directory)
        remove_partial_files(output_directory / STAGE_DIRECTORY_NAME, recursive=True)
        yield progress.report("loading")
        from metacloak.checking.runner import check_pairs  # imports torch

        result, figures = yield from check_pairs(
            inputs, config, output_directory, progress, start_time
        )
        write_report(result, figures, output_directory)
    return result


def _read_inputs(
    clean: ImageSources, protected: ImageSources, config: CheckConfig, output_directory: Path
) -> CheckInputs:
    sources = {
        "clean": clean,
        "protected": protected,
        "written": config.written,
        "reference": config.reference,
    }
    image_sets, skipped = dict.fromkeys(sources, ImageSet()), []
    for role, source in sources.items():
        if source is None:
            continue
        directories = _list_nested_directories(source, output_directory)
        paths = [path for directory in directories for path in list_image_paths(directory)]
        image_sets[role] = read_labeled_image_set(paths or source, role)
        skipped += image_sets[role].skipped
        if paths:
            skipped += [item for path in directories for item in list_icloud_placeholders(path)]
    originals = image_sets["clean"].images
    pairs = pair_images(originals, image_sets["protected"].images, image_sets["written"].images)
    written_images = (file.image for pair in pairs for file in pair.candidates)
    posted_paths = [Path(image.name) for image in written_images if image.is_cloaked]
    validate_report_directory(output_directory, image_sets.values(), posted_paths)

    warnings = [f"Left out: {item.path} ({item.reason})." for item in skipped]
    paired_digests = {pair.original.digest for pair in pairs}
    unpaired_names = [image.name for image in originals if image.digest not in paired_digests]
    if unpaired_names:
        warnings.append(f"No protected photo was given for {', '.join(unpaired_names)}.")
    return CheckInputs(pairs, image_sets["reference"].images, warnings)


def _list_nested_directories(source: ImageSources, output_directory: Path) -> list[Path]:
    """Return the tree of `source` if that is a directory with no image at its top level."""
    if not isinstance(source, str | os.PathLike) or not source:
        return []
    root = Path(source).expanduser()
    if not root.is_dir() or list_image_paths(root):
        return []
    return list(walk_directories(root, output_directory))
