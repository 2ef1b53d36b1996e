"""The private temporary directory that holds a server's copies of the originals."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = "metacloak-page-"
_CLEANUP_SCRIPT = """
import shutil, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.stdin.read()
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""
"""Deletes a directory at the end of its standard input, which a killed server also causes."""


@contextmanager
def create_private_directory() -> Generator[Path]:
    """Yield a directory of mode 0700 that is deleted however this process ends.

    First delete the directories that a power failure left behind.
    """
    _remove_stale_directories()
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX) as root,
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, root],
            stdin=subprocess.PIPE,
            start_new_session=True,  # survives a signal to the server's process group
        ),
        FileLock(Path(root, "lock")),  # the operating system releases it when the process ends
    ):
        directory = Path(root, "files")
        directory.mkdir(0o700)
        try:
            yield directory
        finally:
            remove_directory(directory)  # under the lock, so that no other server deletes it too


def remove_directory(directory: Path) -> None:
    """Delete `directory` recursively, if it exists."""
    with suppress(FileNotFoundError):
        shutil.rmtree(directory)


def _remove_stale_directories() -> None:
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(Timeout, FileNotFoundError):
            # Without `files`, its server may be about to acquire the lock.
            if _is_owned_by_user(root) and (root / "files").is_dir():
                with FileLock(root / "lock", blocking=False):
                    remove_directory(root / "files")
                remove_directory(root)


def _is_owned_by_user(directory: Path) -> bool:
    if directory.is_symlink():
        return False
    return os.name == "nt" or directory.stat().st_uid == os.getuid()  # Windows has one per user
