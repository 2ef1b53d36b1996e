import io
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from face_models import draw_portrait
from playwright.sync_api import expect, sync_playwright
from starlette.testclient import TestClient

from metacloak.web.app import make_app
from metacloak.web.session import Session
from metacloak.web.worker import Task
from metacloak.web.worker_process import TaskCancelled, TaskResult

TIMEOUT_MILLISECONDS = int(os.environ.get("METACLOAK_TEST_TIMEOUT_MS", 180_000))
"""Only a failing test waits that long. Lower it while debugging."""


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    temp_directory: Path
    output_directory: Path

    def list_private_files(self, pattern="*"):
        paths = self.temp_directory.glob(f"metacloak-page-*/**/{pattern}")
        return [path for path in paths if path.is_file()]

    def read_outputs(self):
        return {path.name: path.read_bytes() for path in self.output_directory.glob("*/*")}


@contextmanager
def run_server(home_directory, *flags, **environment):
    """Run the real command on the miniature. It is offline unless `environment` names a hub."""
    temp_directory = home_directory / "temp"
    temp_directory.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "metacloak", "serve", "--model=mini", "--device=cpu", *flags]
    if "BROWSER" not in environment:
        command.append("--no-browser")
    defaults = {
        "HOME": str(home_directory),
        "TMPDIR": str(temp_directory),
        "XDG_PICTURES_DIR": str(home_directory / "Pictures"),
        "METACLOAK_CACHE": str(home_directory / "cache"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | defaults | environment,
        process_group=0,
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Open http://127.0.0.1:"), line
            output_directory = process.stdout.readline().partition("are saved in ")[2].strip()
            yield Server(process, line.split()[1], temp_directory, Path(output_directory))
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children():
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()


@pytest.fixture(scope="module")
def start_shared_server():
    """Return a function like `run_server` whose servers last for the test module."""
    with ExitStack() as stack:
        yield lambda *args, **environment: stack.enter_context(run_server(*args, **environment))


@pytest.fixture
def start_server(tmp_path):
    """Return a function that starts a server. Those of one test share their directories."""
    with ExitStack() as stack:
        yield lambda *flags, **environment: stack.enter_context(
            run_server(tmp_path, *flags, **environment)
        )


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    if not executable:
        pytest.skip("Chromium is not on the PATH")
    features = "quic", "gpu", "background-networking", "component-update", "sync"
    with sync_playwright() as playwright:
        flags = [f"--disable-{feature}" for feature in features]
        with playwright.chromium.launch(executable_path=executable, args=flags) as browser:
            expect.set_options(timeout=TIMEOUT_MILLISECONDS)
            yield browser


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context(viewport={"width": 1100, "height": 800}, has_touch=True) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert not errors


@pytest.fixture
def session(tmp_path, monkeypatch):
    """Return a session whose tasks are queued but not executed."""
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path / "cache"))
    worker, options = SimpleNamespace(submit=Task), {"model": "mini", "device": "cpu"}
    return Session(tmp_path / "private", tmp_path / "output", worker, options, {})


@pytest.fixture
def restart_session(session):
    """Return a function that resets `session` as a new server process would."""
    directories = session.private_directory, session.output_directory
    return lambda: session.__init__(*directories, session._worker, session.server_options, {})


@pytest.fixture
def client(session):
    app = make_app(session, "secret", lambda: None)
    return TestClient(app, base_url="http://127.0.0.1:8000/secret/")


@pytest.fixture
def upload_file(client):
    def post_file(name, content=None, seed=0, role="input"):
        """Upload `content`, by default a JPEG that depends on `seed`, and return the state."""
        if content is None:
            file = io.BytesIO()
            draw_portrait(markers=(), size=(80, 64), seed=seed).save(file, "JPEG")
            content = file.getvalue()
        return client.post("images", params={"name": name, "role": role}, content=content).json()

    return post_file


@pytest.fixture
def execute_task():
    def execute_in_process(task, should_cancel=lambda event: False):
        """Run `task` as the worker would, until `should_cancel`, and return its value."""

        def record_event(event):
            task.record_event(event)
            if should_cancel(event):
                raise TaskCancelled

        try:
            task.result = TaskResult("done", task.function(record_event))
        except TaskCancelled:
            task.result = TaskResult("cancelled")
        return task.result.value

    return execute_in_process


@pytest.fixture
def run_protection(client, session, execute_task):
    def execute_runs(cancel_stage=None):
        """Start a run, execute each task up to `cancel_stage`, and return the finished results."""
        assert client.post("run").is_success
        tasks = [run.task for run in session.unfinished_runs]
        values = [execute_task(task, lambda event: event.stage == cancel_stage) for task in tasks]
        return [value for value in values if value]

    return execute_runs


@pytest.fixture
def finish_comparison(client, session, execute_task):
    def complete_task(comparison=None):
        """End the comparison with `comparison`, or else execute it, and return the next state."""
        client.post("estimate")
        if comparison:
            session.comparison_task.result = TaskResult("done", comparison)
        else:
            execute_task(session.comparison_task)
        return client.post("estimate").json()

    return complete_task
