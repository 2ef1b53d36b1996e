"""Read and validate the inputs of one or several subjects, before any model is loaded."""

from collections.abc import Iterable
from pathlib import Path

from metacloak.errors import InputError
from metacloak.files import StrPath, check_inputs_outside_output
from metacloak.imaging.directories import find_unprotected_outputs, walk_directories
from metacloak.imaging.discovery import (
    ImageSources,
    Skipped,
    find_subject_directories,
    list_icloud_placeholders,
    list_image_paths,
)
from metacloak.progress import Operation
from metacloak.protection.config import ProtectConfig
from metacloak.protection.inputs import read_job
from metacloak.protection.output_directory import OutputDirectory
from metacloak.protection.run_progress import RunProgress

UNNAMED_SUBJECT = ""
"""The name of the only subject of a `protect` call."""

OutputDirectories = dict[str, OutputDirectory]
"""The planned job of each subject, by name."""


def plan_single_subject(
    inputs: ImageSources, output: StrPath | None, config: ProtectConfig, progress: RunProgress
) -> Operation[OutputDirectories]:
    """Read `inputs`, and decide which need a new cloak with `config` in the directory `output`."""
    yield progress.report("reading")
    path = None if output is None else Path(output).expanduser()
    job = yield from read_job(inputs, path, config, progress)
    return {UNNAMED_SUBJECT: OutputDirectory(job, path)}


def plan_subjects(
    directories: StrPath | Iterable[StrPath],
    output: StrPath | None,
    config: ProtectConfig,
    progress: RunProgress,
) -> Operation[OutputDirectories]:
    """Plan each subject in `directories` under `output`, or raise one error for all that fail."""
    if config.reference is not None:
        raise InputError("`reference` shows one subject, so it cannot be used for several.")
    yield progress.report("reading")
    root = None if output is None else Path(output).expanduser()
    input_directories, skipped = find_subject_directories(directories, root)
    if root:
        check_inputs_outside_output(root, input_directories.values())
    progress.job_count = len(input_directories)
    output_directories, error_messages = OutputDirectories(), []
    for name, source in input_directories.items():
        searched = list(walk_directories(source, root)) if config.recursive else [source]
        if not any(map(list_image_paths, searched)):
            skipped.append(Skipped(source, "a directory with no photo directly in it"))
            for directory in searched:
                skipped += list_icloud_placeholders(directory)
            continue
        try:
            job = yield from read_job(source, root, config, progress)
            output_directories[name] = OutputDirectory(job, root / name if root else None)
        except InputError as error:
            error_messages.append(f"{name}: {error}")
    if error_messages:
        raise InputError("\n".join(error_messages))
    if not output_directories:
        lines = [f"Not protected: {entry.path} ({entry.reason})" for entry in skipped]
        raise InputError(
            "\n".join(["No subject's directory has photos.", *lines]),
            hint="For photos in its subdirectories, pass `recursive=True`.",
        )
    if root:
        skipped += find_unprotected_outputs(root, excluded_names=output_directories)
    last_directory = next(reversed(output_directories.values()))
    last_directory.job.skipped.extend(skipped)
    return output_directories
