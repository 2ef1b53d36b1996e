"""Lock a run's checkpoint in the private cache, and delete it when it is no longer needed."""

import shutil
import time
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path

from metacloak.cache import compute_digest, get_cache_directory
from metacloak.errors import InputError
from metacloak.files import make_private_directory

FORMAT = 1
RETENTION_DAYS = 30
"""The age at which an abandoned checkpoint is deleted."""
STAGING_SUFFIX = ".staging"
"""Of the directory beside a checkpoint that holds every temporary file of a save."""
_LEGACY_PARTIAL_SUFFIX = ".partial"
_LISTING_SUFFIX = ".photos"
"""Of the file beside a checkpoint that lists its images and their output directory."""


def get_checkpoint_path(run_name: str) -> Path:
    """Return the checkpoint file of the run `run_name`. It may not exist."""
    return _get_checkpoint_directory() / f"{run_name}.safetensors"


def check_cache_outside(output_directory: Path) -> None:
    """Raise `InputError` if the cache lies inside `output_directory`, which users publish."""
    if get_cache_directory().resolve().is_relative_to(output_directory.resolve()):
        raise InputError(
            f"The output directory {output_directory} holds the cache {get_cache_directory()}, "
            "with which a cloak can be removed.",
            hint="Choose another `output`.",
        )


@contextmanager
def lock_checkpoint(
    run_name: str, output_directory: Path, image_digests: Iterable[str]
) -> Generator[Path | None]:
    """Yield the checkpoint's path, or None while a run for another directory holds it.

    The checkpoint is deleted unless the block raises.

    Args:
        run_name: The digest of the run's images and config.
        output_directory: The directory that the run writes to.
        image_digests: The file digests of the run's images.
    """
    _remove_stale_files()
    with (
        _acquire_lock(compute_digest(run_name, output_directory.resolve())) as is_only_run,
        _acquire_lock(run_name) as owns_checkpoint,
    ):
        if not is_only_run:
            raise InputError(
                f"Another run is already cloaking these photos into {output_directory}."
            )
        if not owns_checkpoint:
            yield None
            return
        checkpoint_path = get_checkpoint_path(run_name)
        with suppress(OSError):
            entries = _make_listing_entries(output_directory, image_digests)
            checkpoint_path.with_suffix(_LISTING_SUFFIX).write_text(" ".join(entries))
        yield checkpoint_path
        _delete_checkpoint(run_name)


def delete_superseded_checkpoints(output_directory: Path, image_digests: Iterable[str]) -> None:
    """Delete each idle checkpoint for `output_directory` that has any of `image_digests`."""
    _remove_stale_files()
    entries = _make_listing_entries(output_directory, image_digests)
    for listing in _get_checkpoint_directory().glob(f"*{_LISTING_SUFFIX}"):
        with suppress(OSError, ValueError):
            if not entries.isdisjoint(listing.read_text().split()):
                with _acquire_lock(listing.stem) as is_idle:
                    if is_idle:
                        _delete_checkpoint(listing.stem)


def list_checkpointed_images(
    output_directory: Path, image_digests: Iterable[str]
) -> dict[str, set[str]]:
    """Return, for each run that has a checkpoint, those of `image_digests` that it was cloaking."""
    digests_by_entry = {
        _make_listing_entry(output_directory, digest): digest for digest in image_digests
    }
    digests_by_run = {}
    for listing in sorted(_get_checkpoint_directory().glob(f"*{_LISTING_SUFFIX}")):
        with suppress(OSError, ValueError):
            entries = digests_by_entry.keys() & listing.read_text().split()
            if entries and get_checkpoint_path(listing.stem).exists():
                digests_by_run[listing.stem] = {digests_by_entry[entry] for entry in entries}
    return digests_by_run


@contextmanager
def lock_outputs() -> Generator[None]:
    """Block until no other run is writing outputs, so that the first cloak of an image wins."""
    with _acquire_lock("outputs", blocking=True):
        yield


@contextmanager
def _acquire_lock(name: str, blocking: bool = False) -> Generator[bool]:
    """Yield False if another run holds the lock. An unwritable cache counts as unlocked."""
    from filelock import FileLock, Timeout  # deferred to keep `--help` fast

    lock_path = get_checkpoint_path(name).with_suffix(".lock")
    lock, is_available = FileLock(lock_path, blocking=blocking, thread_local=False), True
    try:
        make_private_directory(lock_path.parent)
        lock.acquire()
    except OSError as error:
        is_available = not isinstance(error, Timeout)
    try:
        yield is_available
    finally:
        lock.release()


def _remove_stale_files() -> None:
    """Delete expired checkpoints, and the temporary files of killed runs."""
    expiry_time = time.time() - RETENTION_DAYS * 86400
    for path in _get_checkpoint_directory().glob("*"):
        with suppress(OSError):  # another run may delete it first
            if path.suffix in (STAGING_SUFFIX, _LEGACY_PARTIAL_SUFFIX):
                with _acquire_lock(path.stem) as is_idle:
                    if is_idle:
                        _remove_path(path)
            # Without a staging directory, safetensors puts `.tmp*` files here.
            elif path.name.startswith(".tmp") or path.stat().st_mtime < expiry_time:
                _remove_path(path)


def _delete_checkpoint(run_name: str) -> None:
    for suffix in ".safetensors", STAGING_SUFFIX, _LEGACY_PARTIAL_SUFFIX, _LISTING_SUFFIX:
        with suppress(OSError):
            _remove_path(get_checkpoint_path(run_name).with_suffix(suffix))


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _make_listing_entries(output_directory: Path, image_digests: Iterable[str]) -> set[str]:
    return {_make_listing_entry(output_directory, digest) for digest in image_digests}


def _make_listing_entry(output_directory: Path, image_digest: str) -> str:
    return compute_digest(output_directory.resolve(), image_digest)


def _get_checkpoint_directory() -> Path:
    return get_cache_directory() / f"checkpoints-{FORMAT}"
