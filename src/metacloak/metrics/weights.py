"""Download and verify the metrics' weights.

A file that is absent or invalid raises `MetricUnavailableError`. Files are verified before a
library reads them, so that any other exception is a bug and propagates.
"""

import json
import pickle
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from metacloak.errors import DownloadError, MetricUnavailableError
from metacloak.files import atomic_write
from metacloak.hub import RemoteSnapshot, download_file, fetch_snapshot
from metacloak.metrics.legacy_checkpoint import read_legacy_checkpoint

_WEIGHT_FILENAMES = "model.safetensors", "pytorch_model.bin"
# A damaged pickle can raise any of these.
_PARSER_ERRORS = (
    *(OSError, ValueError, RuntimeError, EOFError, LookupError, TypeError, AttributeError),
    *(pickle.UnpicklingError, SafetensorError),
)


def load_pretrained_network(model_class: Any, repository: str) -> Any:
    """Return the transformers `model_class` from the hub's `repository`, in float32 on the CPU."""
    directory = fetch_hub_files(repository, ["config.json"], alternatives=_WEIGHT_FILENAMES)
    network, report = model_class.from_pretrained(
        directory, dtype=torch.float32, weights_only=True, output_loading_info=True
    )
    missing_keys = sorted(report["missing_keys"])
    if missing_keys:  # transformers initializes these at random
        raise MetricUnavailableError(
            f"{repository} lacks {len(missing_keys)} of its tensors, such as {missing_keys[0]}.",
            hint=_format_redownload_hint(repository),
        )
    return network.requires_grad_(False).eval()


def fetch_hub_files(
    repository: str, filenames: Sequence[str], alternatives: Sequence[str] = ()
) -> Path:
    """Return the directory of a snapshot, downloading only the files that are not cached.

    Args:
        repository: A hub id.
        filenames: The files that are required.
        alternatives: Files of which the first that exists is required.
    """

    def list_required_files(directory: Path) -> list[Path]:
        paths = [directory / name for name in alternatives]
        chosen = [path for path in paths if path.is_file()] or paths
        return [*(directory / name for name in filenames), *chosen[:1]]

    def is_complete(directory: Path) -> bool:
        return all(path.is_file() for path in list_required_files(directory))

    def download_files(snapshot: RemoteSnapshot) -> None:
        snapshot.download_files(filenames)
        for name in alternatives:
            if not is_complete(snapshot.directory):
                snapshot.download_files([name])

    try:
        directory = fetch_snapshot(repository, is_complete, download_files)
    except DownloadError as error:
        hint = f"Or run `hf download {repository}`."
        raise MetricUnavailableError(str(error), hint=hint) from error
    for path in list_required_files(directory):
        if not path.is_file():
            raise MetricUnavailableError(f"{repository} has no {path.name}.")
        if not _is_valid_file(path, path.suffix):
            raise MetricUnavailableError(
                f"{path.name} of {repository} is damaged, or holds more than data.",
                hint=_format_redownload_hint(repository),
            )
    return directory


def fetch_checkpoints(
    urls_by_name: Mapping[str, Sequence[str]], directory: Path | None = None
) -> Path:
    """Download the PyTorch files that are not cached, and return their directory.

    A file in PyTorch's legacy format is converted in place, so that `weights_only` can load it.

    Args:
        urls_by_name: For each file name, the URLs to try in order.
        directory: Where the library that reads the files looks for them. Default: torch.hub's.
    """
    directory = directory or Path(torch.hub.get_dir(), "checkpoints")
    for name, urls in urls_by_name.items():
        path = directory / name
        if _needs_download(path):
            try:
                download_file(urls, path, _validate_download)
            except OSError as error:
                cause = str(error).partition("\n")[0].rstrip(".")
                raise MetricUnavailableError(
                    f"{name} could not be downloaded ({cause}).",
                    hint=f"Check the connection, or put a copy in {directory}.",
                ) from error
        elif not _is_valid_file(path, ".pt"):
            raise MetricUnavailableError(
                f"{name} is damaged, or holds more than tensors.",
                hint=f"Delete it from {directory}, so that it is downloaded again.",
            )
        if not _is_archive(path):
            checkpoint = read_legacy_checkpoint(path)
            with atomic_write(path) as file:
                torch.save(checkpoint, file)
    return directory


def _format_redownload_hint(repository: str) -> str:
    return f"Run `hf download {repository} --force-download`."


def _needs_download(path: Path) -> bool:
    """Return whether `path` is absent, or is an HTML page or truncated archive cached earlier."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        header = file.read(64).lstrip()
    if header.startswith(b"PK"):
        return not zipfile.is_zipfile(path)
    return not header or header.startswith(b"<")


def _is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _validate_download(path: Path) -> None:
    if not _is_valid_file(path, ".pt"):
        raise DownloadError("the response is not a PyTorch file of tensors")


def _is_valid_file(path: Path, suffix: str) -> bool:
    """Return whether `path` parses in the format of `suffix`. No code in it is executed."""
    try:
        match suffix:
            case ".json":
                json.loads(path.read_bytes())
            case ".safetensors":
                safe_open(path, "pt")  # type: ignore[no-untyped-call, unused-ignore]
            case ".pt" if not _is_archive(path):
                read_legacy_checkpoint(path)
            case ".pt" | ".bin":
                # An archive's index has the size of each tensor, so none needs to be read.
                with warnings.catch_warnings(action="ignore"):
                    torch.load(path, map_location="meta", weights_only=True)
    except _PARSER_ERRORS:
        return False
    return True
