"""The real command: its port, its private directory and its shutdown."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener, url2pathname

import psutil
import pytest
from typer.testing import CliRunner

from metacloak import mini
from metacloak.cli.main import app

IMAGE_CONTENT = (mini.SAMPLES / "subject-1" / "1.png").read_bytes()


def send_request(server, path, body=None):
    with build_opener(ProxyHandler({})).open(server.url + path, body) as response:
        return json.load(response)


def upload_image(server):
    """Upload one image, and return its copies in the directories of all servers."""
    send_request(server, "images?name=a.png", IMAGE_CONTENT)
    return server.list_private_files("a.png")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_server_is_private_and_cleans_up_on_signal(start_server, signal_number):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # pytest may run under nohup
    server = start_server(BROWSER="echo")
    signal.signal(signal.SIGHUP, previous_handler)
    opened_url = next(line for line in server.process.stdout if line.startswith("file:")).strip()
    assert urlsplit(server.url).path not in opened_url  # every user can read a command line
    redirect_path = Path(url2pathname(urlsplit(opened_url).path))
    assert redirect_path in server.list_private_files() and server.url in redirect_path.read_text()
    assert upload_image(server)
    [private_directory] = server.temp_directory.glob("metacloak-page-*")
    assert private_directory.stat().st_mode & 0o077 == 0
    connections = psutil.Process(server.process.pid).net_connections()
    assert [item.laddr.ip for item in connections if item.status == "LISTEN"] == ["127.0.0.1"]

    os.killpg(server.process.pid, signal_number)  # as a terminal does
    assert "copies of the originals are removed" in server.process.communicate()[0]
    assert server.process.returncode == 0
    assert not private_directory.exists()


def test_killed_server_keeps_outputs_and_deletes_originals(start_server, tmp_path):
    overrides = "upload.zoom=false", "pool_steps=1", "training.class_images=0"
    flags = [f"--set={override}" for override in overrides]
    server = start_server("-o", tmp_path / "saved", "--steps=2", *flags)
    assert server.output_directory == tmp_path / "saved"
    upload_image(server)
    send_request(server, "run", b"")
    while send_request(server, "state")["run"]["status"] == "running":
        time.sleep(0.1)
    outputs = server.read_outputs()
    assert list(outputs) == ["a.png"]

    os.killpg(server.process.pid, signal.SIGKILL)
    server.process.communicate()  # returns when all child processes have exited too
    assert server.read_outputs() == outputs
    assert not list(server.temp_directory.glob("metacloak-page-*"))


def test_start_deletes_only_stale_directories(start_server):
    running_server = start_server()
    expected_paths = upload_image(running_server)
    killed_server = start_server()
    assert len(upload_image(killed_server)) == 2
    for process in [*psutil.Process(killed_server.process.pid).children(), killed_server.process]:
        process.kill()  # as a power failure does, including the cleanup process
    killed_server.process.communicate()
    assert len(running_server.list_private_files("a.png")) == 2
    assert start_server().list_private_files("a.png") == expected_paths


def test_serve_rejects_unwritable_output_directory(tmp_path):
    (tmp_path / "file").touch()
    result = CliRunner().invoke(app, ["serve", "-o", str(tmp_path / "file" / "saved")])
    assert result.exit_code == 1 and "Cannot write to" in result.output


def test_serve_reports_missing_extra_in_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = CliRunner().invoke(app, ["serve"])
    [line] = result.output.splitlines()
    assert result.exit_code == 1 and "pip install starlette uvicorn" in line


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--face-model", "recognizer.onnx"], "is in use"),
        (["--set", "nope=1"], "Unknown setting 'nope'"),
        (["--model", "sd-vae"], "Use --vae sd-vae"),
    ],
)
def test_serve_rejects_used_port_and_invalid_flags(tmp_path, flags, expected_message):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        result = CliRunner().invoke(app, ["serve", "-o", str(tmp_path), "--port", port, *flags])
    assert result.exit_code == 1 and expected_message in result.output


def test_serve_help_imports_no_slow_module():
    command = [sys.executable, "-X", "importtime", "-m", "metacloak", "serve", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--no-browser" in process.stdout
    slow_modules = "torch", "numpy", "starlette", "uvicorn"
    assert not [name for name in slow_modules if name in process.stderr]
