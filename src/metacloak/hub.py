"""Every download: with a progress bar, a timeout, and a check before it counts as cached."""

import hashlib
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError, XetDownloadError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import httpx, tqdm, validate_repo_id  # type: ignore[attr-defined]

from metacloak.errors import DownloadError
from metacloak.files import atomic_write, remove_partial_files

TIMEOUT_SECONDS = 30
"""For connecting and for each read. Hub files use the client's `HF_HUB_DOWNLOAD_TIMEOUT`."""
PROGRESS_DELAY_SECONDS = 1
"""A shorter download shows no bar."""

_DOWNLOAD_FAILURES = (
    OSError,
    ValueError,  # a response that is not the expected JSON
    RuntimeError,  # Xet's transfers
    httpx.HTTPError,
    EntryNotFoundError,
    XetDownloadError,
)

DownloadCallback = Callable[[int, int | None], object]
"""Takes the received bytes of the current file, and its size if that is known."""

_download_callback = ContextVar[DownloadCallback | None]("download_callback", default=None)
_downloads_allowed = ContextVar("downloads_allowed", default=True)


@dataclass(frozen=True)
class RemoteSnapshot:
    """One commit of a hub repository. `directory` is its location in the cache."""

    repository: str
    directory: Path
    files: Sequence[RepoSibling]

    def download_files(self, patterns: Sequence[str]) -> None:
        """Download the uncached files that match `patterns`, in the order of `patterns`."""
        for pattern in patterns:
            for file in self.files:
                path = self.directory / file.rfilename
                if fnmatchcase(file.rfilename, pattern) and not path.is_file():
                    with _use_hub(self.repository):
                        huggingface_hub.hf_hub_download(
                            self.repository,
                            file.rfilename,
                            revision=self.directory.name,
                            tqdm_class=_get_progress_bar_factory(),
                        )
                    _verify_or_delete(path, file)


def fetch_snapshot(
    repository: str,
    is_complete: Callable[[Path], bool],
    download: Callable[[RemoteSnapshot], None],
) -> Path:
    """Return a cached snapshot of `repository` that `is_complete`, or call `download` for one.

    A complete snapshot needs no request. Otherwise the largest cached snapshot is extended at its
    own commit. The latest commit is used only if that fails to complete it, and its directory is
    returned even if it is incomplete.
    """
    snapshots = list_snapshots(repository)
    if cached := next(filter(is_complete, snapshots), None):
        return cached
    if snapshots:
        with suppress(RevisionNotFoundError):
            pinned = _resolve_revision(repository, max(snapshots, key=_count_bytes).name)
            download(pinned)
            if is_complete(pinned.directory):
                return pinned.directory
    latest = _resolve_revision(repository, None)
    download(latest)
    # The client writes no ref for a download by commit hash.
    with atomic_write(_get_main_ref(repository)) as file:
        file.write(latest.directory.name.encode())
    return latest.directory


def list_snapshots(repository: str) -> list[Path]:
    """Return the cached snapshots of `repository`: that of `refs/main` first, then by commit."""
    main_ref = _get_main_ref(repository)
    main_commit = main_ref.read_text().strip() if main_ref.is_file() else None
    snapshots = _get_repository_directory(repository).glob("snapshots/*/")
    return sorted(snapshots, key=lambda path: (path.name != main_commit, path.name))


def list_cached_repositories() -> list[str]:
    """Return the id of each model repository in the cache.

    `scan_cache_dir` omits a whole repository for one broken link or ref, and reads every file's
    size.
    """
    names = sorted(path.name for path in get_hub_cache_directory().glob("models--*"))
    return [name.removeprefix("models--").replace("--", "/") for name in names]


def get_hub_cache_directory() -> Path:
    """Return the Hugging Face cache, resolved as its client resolves it."""
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def download_file(urls: Sequence[str], target: Path, validate: Callable[[Path], object]) -> None:
    """Download to `target` from the first of `urls` that works, or raise `DownloadError`.

    `validate` takes the path of the complete response, and raises `DownloadError` to reject it.
    """
    remove_partial_files(target.parent)
    failures = []
    for url in urls:
        try:
            return _download_url(url, target, validate)
        except _DOWNLOAD_FAILURES as error:
            failures.append(error)
    raise DownloadError(str(failures[0]) or type(failures[0]).__name__) from failures[0]


@contextmanager
def forbid_downloads() -> Generator[None]:
    """Make every download in this context raise `DownloadError`. Other threads are unaffected."""
    token = _downloads_allowed.set(False)
    try:
        yield
    finally:
        _downloads_allowed.reset(token)


@contextmanager
def observe_downloads(callback: DownloadCallback) -> Generator[None]:
    """Report the downloads that start in this context to `callback`, from any thread."""
    token = _download_callback.set(callback)
    try:
        yield
    finally:
        _download_callback.reset(token)


class _ProgressBar(tqdm):
    """Counts bytes for `callback` even if the bar is disabled."""

    def __init__(self, *args: Any, callback: DownloadCallback | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._callback, self._received_bytes = callback, kwargs.get("initial", 0)

    def update(self, n: float | None = 1) -> Any:
        self._received_bytes += int(n or 0)
        if self._callback:
            self._callback(self._received_bytes, self.total)
        return super().update(n)


def _download_url(url: str, target: Path, validate: Callable[[Path], object]) -> None:
    _check_downloads_allowed()
    with huggingface_hub.get_session().stream("GET", url, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        size = int(response.headers.get("Content-Length", 0)) or None
        make_bar = _get_progress_bar_factory()
        with (
            atomic_write(target) as file,
            make_bar(desc=target.name, total=size, unit="B", unit_scale=True) as bar,
        ):
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))
            file.flush()
            validate(Path(file.name))


def _resolve_revision(repository: str, revision: str | None) -> RemoteSnapshot:
    """List the files of `revision`. The listing in `snapshot_download` has no timeout."""
    with _use_hub(repository):
        info = huggingface_hub.HfApi().model_info(
            repository, revision=revision, timeout=TIMEOUT_SECONDS, files_metadata=True
        )
        if not (info.sha and info.sha.isalnum()):
            raise ValueError(f"expected a commit hash, got {info.sha!r}")
    directory = _get_repository_directory(repository) / "snapshots" / info.sha
    return RemoteSnapshot(repository, directory, info.siblings or [])


@contextmanager
def _use_hub(repository: str) -> Generator[None]:
    """Disable the client's telemetry, and turn its errors into `DownloadError`."""
    previous, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        _check_downloads_allowed()
        yield
    except RevisionNotFoundError:
        raise
    except _DOWNLOAD_FAILURES as error:
        raise DownloadError(
            f"{repository} could not be fetched from huggingface.co ({type(error).__name__}).",
            hint="Check the name, the connection and the disk. A gated model needs "
            "`hf auth login`.",
        ) from error
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = previous


def _verify_or_delete(path: Path, expected: RepoSibling) -> None:
    """The client compares only the size, and only with the headers of the same server."""
    is_intact = expected.size in (None, path.stat().st_size)
    if is_intact and expected.lfs:
        with path.open("rb") as file:
            is_intact = hashlib.file_digest(file, "sha256").hexdigest() == expected.lfs.sha256
    if not is_intact:
        path.resolve().unlink()  # the blob, where `path` is a symbolic link
        path.unlink(missing_ok=True)
        raise DownloadError(
            f"the download of {expected.rfilename} differs from its listed size or SHA-256, and "
            "was deleted.",
            hint="Check the connection and any proxy.",
        )


def _check_downloads_allowed() -> None:
    if not _downloads_allowed.get():
        raise DownloadError("Downloads are disabled.")


def _get_progress_bar_factory() -> Any:
    """Unlike the client's default bar, this one is also shown where stderr is no terminal."""
    delays = {"delay": PROGRESS_DELAY_SECONDS, "mininterval": PROGRESS_DELAY_SECONDS}
    return partial(_ProgressBar, callback=_download_callback.get(), **delays)


def _get_repository_directory(repository: str) -> Path:
    validate_repo_id(repository)
    return get_hub_cache_directory() / repo_folder_name(repo_id=repository, repo_type="model")


def _get_main_ref(repository: str) -> Path:
    return _get_repository_directory(repository) / "refs" / "main"


def _count_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
