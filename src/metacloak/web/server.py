"""Serve the page on loopback until a stop is requested, and then delete the private copies."""

import secrets
import signal
import socket
import threading
import webbrowser
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import uvicorn

from metacloak import InputError
from metacloak.auditing.config import AuditOptions
from metacloak.protection.config import ProtectOptions
from metacloak.web.app import make_app
from metacloak.web.session import Session
from metacloak.web.temp_directory import create_private_directory
from metacloak.web.worker import Worker
from metacloak.web.worker_process import STOP_SIGNALS

HOST = "127.0.0.1"
_PRELOADED_MODULES = ("metacloak.protection.runner",)
"""The worker imports these, which takes seconds, while the user selects images."""


def run_server(
    port: int,
    open_browser: bool,
    output_directory: Path,
    protect_options: ProtectOptions,
    audit_options: AuditOptions,
    print_message: Callable[[str], None],
) -> None:
    """Serve until Quit or a signal. Call it from the main thread.

    Args:
        port: The TCP port, or 0 for any free one.
        open_browser: Whether to open the page in the default browser.
        output_directory: The parent of each run's directory of protected images.
        protect_options: The keywords of `protect` that the page does not set.
        audit_options: The keywords of `audit` that the page does not set.
        print_message: Shows one line in the terminal.
    """
    secret = secrets.token_urlsafe(24)
    with ExitStack() as stack:
        listener = stack.enter_context(_create_listener(port))
        private_directory = stack.enter_context(create_private_directory())
        worker = stack.enter_context(closing(Worker(*_PRELOADED_MODULES)))

        def request_stop(*_: object) -> None:
            server.should_exit = True

        session = Session(
            private_directory, output_directory, worker, protect_options, audit_options
        )
        config = uvicorn.Config(
            make_app(session, secret, request_stop),
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        # uvicorn raises a signal again after it has stopped, and Ctrl-C may be repeated. Neither
        # may end the process before the private copies are deleted.
        for signal_number in STOP_SIGNALS:
            is_ignored = signal.getsignal(signal_number) == signal.SIG_IGN
            if not (signal_number.name == "SIGHUP" and is_ignored):  # as under nohup
                signal.signal(signal_number, request_stop)

        url = f"http://{HOST}:{listener.getsockname()[1]}/{secret}/"
        print_message(f"Open {url}")
        print_message(f"Protected photos are saved in {output_directory}")
        print_message(
            "Keep this window open. Ctrl-C stops the page and removes its copies of the originals."
        )
        if open_browser:
            arguments = url, private_directory, print_message
            threading.Thread(target=_open_browser, args=arguments, daemon=True).start()
        server.run([listener])


def _create_listener(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(
            f"Port {port} is in use or not allowed.", hint="Choose another, or 0 for any free one."
        ) from error


def _open_browser(url: str, private_directory: Path, print_message: Callable[[str], None]) -> None:
    """Pass `url` through a private file, because every user can read a process's arguments."""
    redirect_path = private_directory / "open.html"
    redirect_path.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={url}">')
    if not webbrowser.open(redirect_path.as_uri()):
        print_message("No browser was found. Copy the address into one.")
