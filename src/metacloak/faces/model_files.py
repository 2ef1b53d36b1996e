"""Locate and read the ONNX files of face models, for OpenCV."""

from collections.abc import Generator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import cv2
import numpy as np
import numpy.typing as npt

from metacloak.errors import ModelError
from metacloak.hub import RemoteSnapshot, fetch_snapshot

_ALIASES = {"yunet": "opencv/face_detection_yunet", "sface": "opencv/face_recognition_sface"}
_DEFAULT_FILES = {
    _ALIASES["yunet"]: "face_detection_yunet_2023mar.onnx",
    _ALIASES["sface"]: "face_recognition_sface_2021dec.onnx",
}
NO_CONFIG = np.empty(0, np.uint8)
"""OpenCV's config buffer for a model that has none."""


@contextmanager
def open_onnx_model(name: str, role: str, hint: str) -> Generator[npt.NDArray[np.uint8]]:
    """Yield the bytes of `name`: an alias, a path, `OWNER/REPO` or `OWNER/REPO/FILE.onnx`.

    Any failure, also in the body, becomes a `ModelError` that names `role` and has `hint`.
    OpenCV takes bytes because it cannot open a non-ASCII path on Windows.
    """
    log_level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        yield np.fromfile(_locate_file(_ALIASES.get(name, name)), np.uint8)
    except Exception as error:  # the hub client, protobuf, OpenCV and torch each have their own
        cause = " ".join(str(getattr(error, "err", error)).split()).rstrip(".")
        raise ModelError(f"The {role} {name!r} cannot be loaded: {cause}.", hint=hint) from error
    finally:
        cv2.utils.logging.setLogLevel(log_level)


def _locate_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    parts = name.split("/", 2)
    if len(parts) < 2 or name[0] in "./~" or parts[1].endswith(".onnx") or Path(parts[0]).exists():
        raise FileNotFoundError("there is no such file")
    repository = "/".join(parts[:2])
    pattern = parts[2] if len(parts) == 3 else _DEFAULT_FILES.get(repository, "*.onnx")
    directory = fetch_snapshot(
        repository,
        lambda directory: any(path.is_file() for path in directory.glob(pattern)),
        lambda snapshot: _download_only_match(snapshot, pattern),
    )
    paths = {path.name: path for path in directory.glob(pattern)}
    return paths[_get_only_match(list(paths), pattern, repository)]


def _download_only_match(snapshot: RemoteSnapshot, pattern: str) -> None:
    """Download nothing if several files match: the first would later count as the only one."""
    names = [file.rfilename for file in snapshot.files if fnmatchcase(file.rfilename, pattern)]
    names = [name for name in names if name.count("/") == pattern.count("/")]
    if names:
        snapshot.download_files([_get_only_match(names, pattern, snapshot.repository)])


def _get_only_match(names: list[str], pattern: str, repository: str) -> str:
    if len(names) != 1:
        raise ValueError(
            f"expected 1 file matching {pattern} in {repository}, found {len(names)}; name it as "
            f"{repository}/FILE.onnx"
        )
    return names[0]
