"""The child process that calls the API, so that the server stays responsive and survives a crash.

It sends None when it is ready. It answers each `TaskFunction` with `Progress` and
`DownloadProgress` events and then one `TaskResult`. None from the server cancels the task.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

from metacloak import Progress
from metacloak.progress import ProgressCallback
from metacloak.web.task_errors import TaskError, describe_exception

TaskFunction = Callable[[ProgressCallback], object]
TaskStatus = Literal["running", "done", "cancelled", "failed"]
STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
WRITING_STAGE = "writing"
"""A task is not cancelled in this stage: a batch is complete, and only its files are missing."""
_DOWNLOAD_EVENT_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class TaskResult:
    """The status of a task, with its return value if it is done or its error if it failed."""

    status: TaskStatus
    value: object = None
    error: TaskError | None = None


class DownloadProgress(NamedTuple):
    """The status of the file that is being downloaded."""

    received_bytes: int
    total_bytes: int | None


class TaskCancelled(BaseException):
    """Raised by the progress callback, to unwind a cancelled task."""


class _EventSender:
    """Sends the events of one task. A download may report from another thread."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()
        self._next_download_event_time = 0.0

    def send_progress(self, event: Progress) -> None:
        with self._lock:
            self._connection.send(event)
        if event.stage != WRITING_STAGE and self._connection.poll():
            raise TaskCancelled

    def send_download_progress(self, received_bytes: int, total_bytes: int | None) -> None:
        with self._lock:
            if received_bytes == total_bytes or time.monotonic() >= self._next_download_event_time:
                self._connection.send(DownloadProgress(received_bytes, total_bytes))
                self._next_download_event_time = time.monotonic() + _DOWNLOAD_EVENT_INTERVAL_SECONDS


def serve_tasks(connection: Connection, preloaded_modules: Sequence[str]) -> None:
    """Import `preloaded_modules`, then run the tasks from `connection` until it is closed."""
    for signal_number in STOP_SIGNALS:  # the whole process group gets them; the server handles them
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for module_name in preloaded_modules:
        importlib.import_module(module_name)
    gc.freeze()  # excludes the imported objects from later collections
    try:
        connection.send(None)
        while True:
            function = connection.recv()
            if function:  # None is a cancellation that arrived after its task had ended
                connection.send(_run_task(function, _EventSender(connection)))
                _release_device_memory()
    except EOFError, ConnectionError:
        gc.unfreeze()  # otherwise extension modules report leaks at exit


def _run_task(function: TaskFunction, sender: _EventSender) -> TaskResult:
    from metacloak.hub import observe_downloads  # the server's process needs no hub client

    try:
        with observe_downloads(sender.send_download_progress):
            return TaskResult("done", function(sender.send_progress))
    except TaskCancelled:
        return TaskResult("cancelled")
    except Exception as exception:
        error = describe_exception(exception)
        details = traceback.format_exc() if error.kind == "internal" else f"Error: {exception}\n"
        sys.stderr.write(details)
        return TaskResult("failed", error=error)


def _release_device_memory() -> None:
    """Empty the allocator's cache, because the next task sizes its batches by the free memory."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
