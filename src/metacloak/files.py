"""File system operations: private directories, atomic writes, path checks and file names."""

import itertools
import os
import re
import secrets
import sys
import unicodedata
from collections.abc import Container, Generator, Iterable
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from metacloak.errors import InputError

StrPath = str | os.PathLike[str]

_PARTIAL_FILE_NAME = re.compile(r"\.[0-9a-f]{16,32}\.partial")


def make_private_directory(directory: Path) -> None:
    """Create `directory`, or remove the group's and others' access to the existing one."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if directory.stat().st_mode & 0o077:
        with suppress(PermissionError):  # FAT and some network file systems have no modes
            directory.chmod(0o700)


@contextmanager
def use_private_output(output_directory: Path, subdirectory_names: list[str]) -> Generator[None]:
    """Make the named subdirectories private, and on exit remove those that are still empty.

    `output_directory` becomes private too, unless it has entries other than the named ones.
    """
    subdirectories = [output_directory / name for name in subdirectory_names]
    created = [path for path in (*subdirectories, output_directory) if not os.path.lexists(path)]
    entries = output_directory.glob("[!.]*")
    if all(entry in subdirectories for entry in entries):
        make_private_directory(output_directory)
    for directory in subdirectories:
        make_private_directory(directory)
    try:
        yield
    finally:
        for directory in created:
            with suppress(OSError):
                directory.rmdir()


@contextmanager
def atomic_write(target: Path, *, private: bool = False) -> Generator[BinaryIO]:
    """Yield a temporary file that replaces `target` on success. `private` gives it mode 0600."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial_path = target.with_name(f".{secrets.token_hex(8)}.partial")
    opener = partial(os.open, mode=0o600 if private else 0o666)
    try:
        with open(partial_path, "xb", opener=opener) as file:
            _try_lock_file(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # an open file cannot be renamed there
                file.close()
            partial_path.replace(target)
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, recursive: bool = False) -> None:
    """Delete the temporary files that a killed `atomic_write` left in `directory`.

    `recursive` includes its subdirectories.
    """
    for path in directory.glob("**/.*.partial" if recursive else ".*.partial"):
        if _PARTIAL_FILE_NAME.fullmatch(path.name):
            with suppress(OSError):  # on Windows, deleting a file that is being written fails
                with path.open("r+b") as file:
                    is_abandoned = _try_lock_file(file)
                if is_abandoned:
                    path.unlink()


def _try_lock_file(file: BinaryIO) -> bool:
    """Return False if another open handle holds the advisory lock of `file`."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error is a file system without locks
            return not isinstance(error, BlockingIOError)
    return True


def ensure_writable(directory: Path) -> Path:
    """Return `directory`, resolved if it is a link or has `..`, provided that it is writable.

    Raises:
        InputError: If it can be neither created nor written to.
    """
    real_path = Path(os.path.realpath(directory))
    existing_path = next(path for path in (real_path, *real_path.parents) if os.path.lexists(path))
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot write to {directory}: {existing_path} is not a writable directory."
        )
    return real_path if ".." in directory.parts or directory.is_symlink() else directory


def is_inside_directory(directory: Path, path: Path) -> bool:
    """Return whether `path`, or the file that it links to, is at any depth in `directory`."""
    link_and_target = path.parent.resolve() / path.name, path.resolve()
    ancestors = (parent for item in link_and_target for parent in item.parents if parent.exists())
    return directory.exists() and any(map(directory.samefile, ancestors))


def check_inputs_outside_output(output_directory: Path, input_paths: Iterable[Path]) -> None:
    """Raise `InputError` if `output_directory` holds any of `input_paths`."""
    for path in input_paths:
        if is_inside_directory(output_directory, path):
            raise InputError(
                f"The output directory {output_directory} holds the input {path}.",
                hint="Choose another, so that no original is posted with the protected photos.",
            )


def normalize_filename(name: str) -> str:
    """Return a key that is equal for all spellings of `name` that macOS or Windows treat as one."""
    return unicodedata.normalize("NFC", name).casefold()


def make_unique_name(stem: str, suffix: str, existing_keys: Container[str]) -> str:
    """Return `STEM-N.SUFFIX` for the first N from 2 whose key is not among `existing_keys`."""
    names = (f"{stem}-{number}{suffix}" for number in itertools.count(2))
    return next(name for name in names if normalize_filename(name) not in existing_keys)
