"""Run a measurement in a separate process, so that its peak memory is isolated."""

import multiprocessing
import resource
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor


def run_isolated[T](function: Callable[..., T], *args: object) -> T:
    """Return `function(*args)`, computed in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def run_command(*arguments: object) -> str:
    """Run `metacloak` with `arguments` in a subprocess, and return its standard output."""
    command_line = [sys.executable, "-m", "metacloak", *map(str, arguments)]
    process = subprocess.run(command_line, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return process.stdout


def describe_device(name: str) -> str:
    """Return a description of the device that `name`, such as `auto`, selects."""
    import torch  # deferred, so that a measurement of import time starts without it

    from metacloak.diffusion.devices import choose_device

    device = choose_device(name)
    if device.type == "cuda":
        return f"GPU, {torch.cuda.get_device_name(device)}"
    return "CPU" if device.type == "cpu" else f"GPU, {device.type}"


def get_peak_resident_bytes(scope: int = resource.RUSAGE_SELF) -> int:
    """Return the peak resident set size of `scope`, which is a `resource.RUSAGE_*` constant."""
    peak_size = resource.getrusage(scope).ru_maxrss
    return peak_size if sys.platform == "darwin" else peak_size * 1024
