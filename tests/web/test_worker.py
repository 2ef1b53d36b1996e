"""The worker and its child process, which imports the task functions from this module."""

import os
import signal
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import metacloak
from metacloak import Progress
from metacloak.web import worker as worker_module


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[__name__.count(".")])
    with closing(worker_module.Worker()) as worker:
        yield worker


def wait_for_result(task):
    while task.is_running:
        time.sleep(0.01)
    return task.result


def wait_for_progress(task):
    while task.is_running and not task.progress:
        time.sleep(0.01)


def call_without_progress(function, arguments, on_progress):
    return function(*arguments)


def submit_call(worker, function, *arguments, prerequisite=None):
    return worker.submit(partial(call_without_progress, function, arguments), prerequisite)


def get_process_id(worker):
    return wait_for_result(submit_call(worker, os.getpid)).value


def write_slowly(on_progress):
    on_progress(Progress("writing"))
    os.kill(os.getpid(), signal.SIGTERM)  # as sent to the process group
    time.sleep(0.5)
    on_progress(Progress("writing"))
    return "written"


def write_two_batches(on_progress):
    on_progress(Progress("writing", 0.5))
    time.sleep(1)
    try:
        on_progress(Progress("crafting", 0.5))
    finally:
        time.sleep(0.1)
    return "written"


def test_worker_reports_failures_and_continues(worker, tmp_path):
    process_id = get_process_id(worker)
    result = wait_for_result(submit_call(worker, metacloak.protect, tmp_path))
    assert (result.status, result.error.message) == ("failed", "No photos were found.")
    assert wait_for_result(submit_call(worker, int, "x")).error.kind == "internal"
    assert get_process_id(worker) == process_id != os.getpid()

    assert wait_for_result(submit_call(worker, os._exit, 9)).error.kind == "crash"
    assert get_process_id(worker) not in (process_id, None)


def test_worker_skips_task_whose_prerequisite_failed(worker):
    for text, expected_status in ("x", "cancelled"), ("1", "done"):
        task = submit_call(worker, os.getpid, prerequisite=submit_call(worker, int, text))
        assert wait_for_result(task).status == expected_status


def test_close_waits_for_writing_task(worker, monkeypatch):
    monkeypatch.setattr(worker_module, "CANCEL_TIMEOUT_SECONDS", 0)
    task = worker.submit(write_slowly)
    wait_for_progress(task)
    worker.close()
    assert task.result.value == "written"


def test_cancel_during_write_stops_before_next_batch(worker, monkeypatch):
    monkeypatch.setattr(worker_module, "CANCEL_TIMEOUT_SECONDS", 0.7)
    process_id = get_process_id(worker)
    task = worker.submit(write_two_batches)
    wait_for_progress(task)
    task.is_cancel_requested = True
    assert wait_for_result(task).status == "cancelled" and task.has_written
    assert get_process_id(worker) == process_id


def test_cancel_kills_task_without_events(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_module, "CANCEL_TIMEOUT_SECONDS", 0)
    fifo_path = tmp_path / "fifo"
    os.mkfifo(fifo_path)
    task = submit_call(worker, fifo_path.read_bytes)
    with fifo_path.open("wb"):  # returns once the task has started, and blocks it
        task.is_cancel_requested = True
        assert wait_for_result(task).status == "cancelled"
    assert wait_for_result(submit_call(worker, int, "1")).value == 1
