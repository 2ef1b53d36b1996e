"""Enumerate the directories of an input or output tree, and the unprotected images in one."""

import os
from collections.abc import Container, Iterator
from pathlib import Path

from metacloak.imaging.discovery import Skipped
from metacloak.imaging.formats import is_image_file
from metacloak.imaging.writer import is_marked_file


def walk_directories(root: Path, excluded: Path | None = None) -> Iterator[Path]:
    """Yield `root` and each visible directory below it once, except the tree `excluded`."""
    visited = {os.path.realpath(excluded)} if excluded else set()
    yield root
    visited.add(os.path.realpath(root))
    for parent, names, _ in root.walk(follow_symlinks=True):
        candidates = sorted(names, key=lambda name: ((parent / name).is_symlink(), name))
        names.clear()
        for name in candidates:
            real_path = os.path.realpath(parent / name)
            if not name.startswith(".") and name != "__MACOSX" and real_path not in visited:
                visited.add(real_path)
                names.append(name)
                yield parent / name


def find_unprotected_outputs(
    output_directory: Path, excluded_names: Container[str] = ()
) -> Iterator[Skipped]:
    """Yield images at any depth that `protect` did not write, outside the named subdirectories."""
    if not output_directory.is_dir():
        return
    for directory in walk_directories(output_directory):
        top_level_name = "".join(directory.relative_to(output_directory).parts[:1])
        if top_level_name in excluded_names:
            continue
        if not os.access(directory, os.R_OK | os.X_OK):
            yield Skipped(directory, "unreadable directory in the output folder")
            continue
        for path in sorted(directory.iterdir()):
            is_image = path.is_file() and path.suffix != ".partial" and is_image_file(path)
            if is_image and not is_marked_file(path):
                yield Skipped(path, "already in the output folder")
