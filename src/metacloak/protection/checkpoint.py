"""A run's state on disk. It would let someone remove the cloak, so only its owner may read it."""

import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from metacloak.cloak.surrogate_pool import StateDict
from metacloak.progress import WorkUnit
from metacloak.protection.checkpoint_files import STAGING_SUFFIX

_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 2, 60
_DISK_BLOCK_BYTES = 4096


class SavedRun(NamedTuple):
    state: StateDict
    """For `CloakOptimizer.load_state_dict`."""
    unit_counts: dict[WorkUnit, int]


class Checkpoint:
    """One safetensors file, which is valid only for a run with the same `compatibility_key`."""

    def __init__(self, path: Path, compatibility_key: str) -> None:
        self._path, self._compatibility_key = path, compatibility_key
        self._next_save_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    def load(self) -> SavedRun | None:
        """Return the saved run, or None if the file is absent, damaged or incompatible."""
        errors = OSError, SafetensorError, KeyError, TypeError, ValueError
        with suppress(*errors), safe_open(self._path, "pt") as file:
            metadata = file.metadata()
            header = json.loads(metadata["run"])
            if header["circumstances"] != self._compatibility_key:
                return None
            state = {
                name: [file.get_tensor(f"{name}#{index}").clone() for index in range(count)]
                for name, count in header["lengths"].items()
            }
            if metadata.keys() == {"run"}:
                is_valid = _is_plausible(state, header["tasks"])
            else:
                is_valid = metadata["checksum"] == _compute_checksum(metadata["run"], state)
            if is_valid:
                state["completed_operations"] = [torch.tensor(header["moves"])]
                return SavedRun(state, header["tasks"])
        return None

    def is_due(self) -> bool:
        """Return whether to save now.

        Saving takes 2% of the time, or up to 10% in order to happen once a minute.
        """
        return time.monotonic() >= self._next_save_time

    def save(self, get_state: Callable[[], StateDict], unit_counts: Mapping[WorkUnit, int]) -> None:
        """Write `unit_counts` and the result of `get_state`, whose time counts as saving."""
        start_time = time.monotonic()
        try:
            self._write(get_state(), unit_counts)
        finally:
            seconds = time.monotonic() - start_time
            interval = max(
                _MIN_INTERVAL_SECONDS, min(50 * seconds, _MAX_INTERVAL_SECONDS), 10 * seconds
            )
            self._next_save_time = time.monotonic() + interval

    def _write(self, state: StateDict, unit_counts: Mapping[WorkUnit, int]) -> None:
        (operation_count,) = state.pop("completed_operations")
        header_fields = {
            "circumstances": self._compatibility_key,
            "lengths": {name: len(tensors) for name, tensors in state.items()},
            "moves": int(operation_count),
            # Class images have their own cache, which a resumed run counts again.
            "tasks": {unit: count for unit, count in unit_counts.items() if unit != "class image"},
        }
        state = {name: [t.cpu().contiguous() for t in values] for name, values in state.items()}
        tensors = {
            f"{name}#{index}": tensor
            for name, values in state.items()
            for index, tensor in enumerate(values)
        }
        header = json.dumps(header_fields)
        metadata = {"run": header, "checksum": _compute_checksum(header, state)}
        # safetensors adds a randomly named temporary file, which a kill must not orphan.
        staging_directory = self._path.with_suffix(STAGING_SUFFIX)
        staged_path = staging_directory / "state"
        try:
            staging_directory.mkdir(0o700, exist_ok=True)
            save_file(tensors, staged_path, metadata)
            with staged_path.open("r+b") as file:
                os.fsync(file.fileno())
            staged_path.chmod(0o600)
            staged_path.replace(self._path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _compute_checksum(header: str, state: StateDict) -> str:
    """Return the CRC-32 of `header` and of each CPU tensor's type, shape and data."""
    checksum = zlib.crc32(header.encode())
    for tensors in state.values():
        for tensor in tensors:
            checksum = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode(), checksum)
            checksum = zlib.crc32(_get_bytes(tensor), checksum)
    return f"{checksum:08x}"


def _is_plausible(state: StateDict, unit_counts: dict[WorkUnit, int]) -> bool:
    """Check a legacy checkpoint, which has no checksum, for non-finite values and zeroed blocks."""
    if not all(tensor.isfinite().all() for tensors in state.values() for tensor in tensors):
        return False
    try:
        torch.Generator().set_state(state["generator"][0])
    except RuntimeError:
        return False
    if not unit_counts.get("image step"):
        return True  # the perturbations are zero before their first step
    deltas = (bytes(_get_bytes(delta)) for delta in state["cloaks"][::2])
    return not any(bytes(min(len(data), _DISK_BLOCK_BYTES)) in data for data in deltas)


def _get_bytes(tensor: torch.Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    return tensor.detach().flatten().view(torch.uint8).numpy().data
