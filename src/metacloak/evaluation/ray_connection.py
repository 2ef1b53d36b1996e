"""Start a local Ray or join a cluster, and restore this process's state afterwards."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from metacloak.dependencies import import_extra
from metacloak.errors import InputError
from metacloak.evaluation import ray_privacy
from metacloak.evaluation.ray_executor import MAX_RETRIES, RayExecutor

LOCAL_ADDRESS = "local"
CONNECT_TIMEOUT_SECONDS = 5

_LOGGING_OPTIONS = {"log_to_driver": False, "logging_level": logging.CRITICAL}
_JOIN_ENVIRONMENT = {
    "RAY_gcs_server_port_wait_time_s": "1",  # one connection attempt, in place of 20
    "RAY_py_gcs_connect_timeout_s": str(CONNECT_TIMEOUT_SECONDS),
}


@contextmanager
def connect_to_ray(address: str, device: str) -> Generator[RayExecutor]:
    """Yield an executor. A connection that this process already has is reused, and stays open.

    Args:
        address: `local` starts Ray on this machine. `auto` or `host:port` joins a cluster.
        device: `auto`, `cpu`, `cuda` or `mps`.
    """
    if device not in ("auto", "cpu", "cuda", "mps"):
        raise InputError(
            f"With `ray`, `device` must be auto, cpu, cuda or mps, got {device!r}.",
            hint="Ray assigns the GPUs. Restrict them with CUDA_VISIBLE_DEVICES where Ray starts.",
        )
    ray = import_extra("ray", "ray")
    with ExitStack() as stack:
        if ray.is_initialized():
            _verify_same_cluster(ray, address)
        else:
            stack.enter_context(_open_session(ray, address))
        yield stack.enter_context(closing(RayExecutor(device)))


@contextmanager
def _open_session(ray: Any, address: str) -> Generator[None]:
    """Make this process a Ray driver until exit."""
    is_local = address == LOCAL_ADDRESS
    variables = {
        "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", ""),  # Ray overwrites it
        "RAY_task_oom_retries": str(MAX_RETRIES),  # the default is unlimited
        **(ray_privacy.get_local_environment() if is_local else _JOIN_ENVIRONMENT),
    }
    with ExitStack() as stack:
        stack.enter_context(ray_privacy.use_driver_settings())
        original_variables = {name: os.environ.get(name) for name in variables}
        stack.callback(_update_environment, ray, original_variables)
        _update_environment(ray, variables)
        logger = logging.getLogger("ray")
        stack.callback(logger.setLevel, logger.level)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        try:
            if is_local:
                with _defer_interrupts():
                    ray.init(address, **ray_privacy.get_local_init_options(), **_LOGGING_OPTIONS)
            else:
                _join_cluster(ray, address)
            yield
        finally:
            with _defer_interrupts():
                ray.shutdown(wait_for_processes=True)


def _join_cluster(ray: Any, address: str) -> None:
    """Connect to `address`. The checks come first, because `ray.init` retries for minutes."""
    services = ray._private.services
    try:
        canonical_address = services.canonicalize_bootstrap_address(address)
        host, port = services.parse_address(canonical_address or "") or ("", "")
        socket.create_connection((host, int(port)), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster is listening at {address!r} ({str(error).rstrip('.')}).",
            hint="Give the head node's host:port, or `ray=local` to start Ray on this machine.",
        ) from error
    if not services.find_node_ids():
        raise InputError(
            f"This machine is not a node of a Ray cluster at {address!r}.",
            hint="Run the command on a node, or join with `ray start` as in docs/cluster.md.",
        )
    try:
        ray.init(canonical_address, **_LOGGING_OPTIONS)
    except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        reason = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"Cannot join the Ray cluster at {address!r}: {reason}") from error


def _verify_same_cluster(ray: Any, address: str) -> None:
    """Raise `InputError` unless `address` names the cluster of this process's one connection."""
    connected_address = ray.get_runtime_context().gcs_address
    if address in ("auto", connected_address):
        return
    if address != LOCAL_ADDRESS or len(ray.nodes()) > 1:
        raise InputError(
            f"This process is connected to Ray at {connected_address}, and not to {address!r}.",
            hint="Use `ray=auto`, or call ray.shutdown() first.",
        )


def _update_environment(ray: Any, variables: Mapping[str, str | None]) -> None:
    """Set `variables`, delete those that are None, and make Ray's native code read them again."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _defer_interrupts() -> Generator[None]:
    """Deliver SIGINT only on exit. Interrupting Ray's start or shutdown orphans its processes."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    deferred_signals: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: deferred_signals.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred_signals:
            signal.raise_signal(signal.SIGINT)
