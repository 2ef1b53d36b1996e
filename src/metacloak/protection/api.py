"""The public functions that protect images."""

import time
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Unpack

from metacloak.errors import InputError
from metacloak.files import StrPath
from metacloak.imaging.discovery import ImageSources, NoImagesError, Skipped, read_image_set
from metacloak.imaging.reader import UnreadableImageError
from metacloak.progress import (
    Operation,
    Progress,
    ProgressCallback,
    ProgressTracker,
    append_result,
    run_to_completion,
)
from metacloak.protection.config import ProtectConfig, ProtectOptions
from metacloak.protection.execution import estimate_job, run_jobs
from metacloak.protection.planning import UNNAMED_SUBJECT, plan_single_subject, plan_subjects
from metacloak.protection.results import Forecast, Result
from metacloak.protection.run_progress import RunProgress


def protect(
    inputs: ImageSources,
    output: StrPath | None = None,
    *,
    on_progress: ProgressCallback | None = None,
    **options: Unpack[ProtectOptions],
) -> Result:
    """Cloak the images of one subject.

    Args:
        inputs: A file, a directory, a PIL image, a NumPy array, a torch tensor, or a list of these.
        output: The directory for the protected images. Repeating a call with the same directory
            resumes it. If None, nothing is written, and each `Protected.image` is in memory.
        on_progress: Called with each `Progress` event.
        **options: The fields of `ProtectConfig`.

    Raises:
        MetaCloakError: If an input, an option or a model cannot be used.
    """
    return run_to_completion(run_protection(inputs, output, options), on_progress)


def iter_protect(
    inputs: ImageSources, output: StrPath | None = None, **options: Unpack[ProtectOptions]
) -> Generator[Progress | Result]:
    """Yield the `Progress` events of `protect`, and then its `Result`. Close it to cancel.

    `inputs`, `output` and `options` are as for `protect`.
    """
    return append_result(run_protection(inputs, output, options))


def protect_subjects(
    folders: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    on_progress: ProgressCallback | None = None,
    **options: Unpack[ProtectOptions],
) -> dict[str, Result]:
    """Cloak several subjects, and return the result for each name. All are validated first.

    Args:
        folders: A directory for each subject, or one directory whose subdirectories are subjects.
        output: The directory in which each subject gets a subdirectory with its name.
        on_progress: Called with each `Progress` event.
        **options: The fields of `ProtectConfig`.

    Raises:
        MetaCloakError: As `protect` does. An image that fails verification is reported after
            all subjects have run.
    """
    start_time, progress = time.monotonic(), RunProgress()
    config = ProtectConfig.from_options(options)
    directories = run_to_completion(plan_subjects(folders, output, config, progress), on_progress)
    return run_to_completion(run_jobs(directories, start_time, progress), on_progress)


def dry_run(
    inputs: ImageSources, output: StrPath | None = None, **options: Unpack[ProtectOptions]
) -> Forecast:
    """Validate a call of `protect` and estimate its cost. Downloads only configs and YuNet.

    `inputs`, `output` and `options` are as for `protect`.
    """
    config = ProtectConfig.from_options(options)
    directories = run_to_completion(plan_single_subject(inputs, output, config, RunProgress()))
    return estimate_job(directories[UNNAMED_SUBJECT])


def dry_run_subjects(
    folders: StrPath | Iterable[StrPath],
    output: StrPath | None = None,
    **options: Unpack[ProtectOptions],
) -> dict[str, Forecast]:
    """Return `dry_run` for each subject.

    `folders`, `output` and `options` are as for `protect_subjects`.
    """
    config = ProtectConfig.from_options(options)
    directories = run_to_completion(plan_subjects(folders, output, config, RunProgress()))
    return {name: estimate_job(directory) for name, directory in directories.items()}


def find_images(directory: StrPath) -> tuple[list[Path], list[Skipped]]:
    """Return the files in `directory` that `protect` can read, and the reason for each other one.

    `protect` rejects a directory that has a damaged image; pass it these paths to omit that image.
    """
    root = Path(directory).expanduser()
    if not root.is_dir():
        raise InputError(f"{root} is not a directory.")
    paths, skipped = [], []
    for path in sorted(root.iterdir()):
        if path.is_dir():
            skipped.append(Skipped(path, "subfolder"))
            continue
        try:
            read_image_set(path)
        except NoImagesError as error:
            skipped += error.skipped
        except UnreadableImageError as error:
            skipped.append(Skipped(path, f"cannot be read: {error.reason}"))
        else:
            paths.append(path)
    return paths, skipped


def run_protection(
    inputs: ImageSources,
    output: StrPath | None,
    options: ProtectOptions,
    progress: ProgressTracker | None = None,
) -> Operation[Result]:
    """Run `protect(inputs, output, **options)` as an operation that reports to `progress`."""
    start_time, run_progress = time.monotonic(), RunProgress(progress)
    config = ProtectConfig.from_options(options)
    directories = yield from plan_single_subject(inputs, output, config, run_progress)
    results = yield from run_jobs(directories, start_time, run_progress)
    return results[UNNAMED_SUBJECT]
