"""Background tasks, and the one child process that runs them in order."""

import multiprocessing
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from metacloak import Progress
from metacloak.web.task_errors import make_task_error
from metacloak.web.worker_process import (
    WRITING_STAGE,
    DownloadProgress,
    TaskFunction,
    TaskResult,
    serve_tasks,
)

CANCEL_TIMEOUT_SECONDS = 5.0
"""The time for a cancelled task to reach its next `Progress` event, before it is killed."""
POLL_INTERVAL_SECONDS = 0.1


@dataclass
class Task:
    """One call in the child process. The worker's thread updates the fields."""

    function: TaskFunction
    prerequisite: Task | None = None
    """An earlier task. Unless its status is `done`, this one is cancelled without running."""
    is_cancel_requested: bool = False
    """Set it to cancel the task."""
    progress: Progress | None = None
    download: DownloadProgress | None = None
    """None unless a download is in progress."""
    has_written: bool = False
    """Whether any batch has reached the writing stage. More batches may follow."""
    notices: list[str] = field(default_factory=list)
    result: TaskResult = field(default=TaskResult("running"))

    @property
    def is_running(self) -> bool:
        return self.result.status == "running"

    @property
    def is_writing(self) -> bool:
        return bool(self.progress and self.progress.stage == WRITING_STAGE)

    def record_event(self, event: Progress | DownloadProgress) -> None:
        """Update the fields from `event`."""
        if isinstance(event, DownloadProgress):
            self.download = None if event.received_bytes == event.total_bytes else event
            return
        self.progress, self.download = event, None
        self.has_written |= self.is_writing
        if event.notice:
            self.notices.append(event.notice)


class Worker:
    """Owns the child process, which it starts at once and restarts after a kill or a crash."""

    def __init__(self, *preloaded_modules: str) -> None:
        """Start the process, which imports `preloaded_modules` before its first task."""
        self._preloaded_modules = preloaded_modules
        self._executor = ThreadPoolExecutor(1)
        self._is_closing = False
        self._start_process()

    def submit(self, function: TaskFunction, prerequisite: Task | None = None) -> Task:
        """Queue the picklable `function`, to run if `prerequisite` is None or succeeds."""
        task = Task(function, prerequisite)
        self._executor.submit(self._complete_task, task)
        return task

    def close(self) -> None:
        """Cancel all tasks, wait for one that is writing its results, and end the process."""
        self._is_closing = True
        self._executor.shutdown()
        if self._is_ready:  # the process is idle, and exits when the pipe closes
            self._connection.close()
            self._process.join(CANCEL_TIMEOUT_SECONDS)
        self._kill_process()

    def _start_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        arguments = child_connection, self._preloaded_modules
        self._process = context.Process(target=serve_tasks, args=arguments)
        self._process.start()
        child_connection.close()
        self._is_ready = False

    def _kill_process(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _complete_task(self, task: Task) -> None:
        """Set `task.result` whatever happens, because a running task blocks the session."""
        try:
            task.result = self._run_task(task)
        except EOFError, ConnectionError:
            self._kill_process()
            task.result = TaskResult("failed", error=make_task_error("crash"))
        except Exception:
            traceback.print_exc()
            self._kill_process()
            task.result = TaskResult("failed", error=make_task_error("internal"))

    def _run_task(self, task: Task) -> TaskResult:
        if task.prerequisite and task.prerequisite.result.status != "done":
            return TaskResult("cancelled")
        while not self._should_cancel(task):
            if not self._process.is_alive():
                self._start_process()
            if self._is_ready:
                self._connection.send(task.function)
                return self._receive_events(task)
            if self._connection.poll(POLL_INTERVAL_SECONDS):
                self._is_ready = self._connection.recv() is None
        return TaskResult("cancelled")

    def _receive_events(self, task: Task) -> TaskResult:
        deadline = None
        while deadline is None or task.is_writing or time.monotonic() < deadline:
            if deadline is None and self._should_cancel(task):
                self._connection.send(None)
                deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
            if self._connection.poll(POLL_INTERVAL_SECONDS):
                message = self._connection.recv()
                if isinstance(message, TaskResult):
                    return message
                if deadline is not None and task.is_writing:  # the timeout excludes writing
                    deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
                task.record_event(message)
        self._kill_process()
        return TaskResult("cancelled")

    def _should_cancel(self, task: Task) -> bool:
        return task.is_cancel_requested or self._is_closing
