"""Measure the page's overhead and its time estimate, on the miniature and the CPU."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from photo import write_test_image

import metacloak

OPTIONS = {"model": "mini", "device": "cpu", "steps": 30, "seed": 0}
IMAGE_SIZES = (512, 384), (4032, 3024)
IMAGE_COUNT = 2
POLL_INTERVAL_SECONDS = 0.3
"""As in the page's script."""
CANCEL_FRACTION = 0.5

State = dict[str, Any]


class PageClient:
    """Makes the requests that the browser makes."""

    def __init__(self, url: str) -> None:
        self._url, self._opener = url, build_opener(ProxyHandler({}))

    def send_request(self, path: str, body: bytes | None = None) -> bytes:
        """Return the response to a GET of `path`, or to a POST if `body` is given."""
        with self._opener.open(self._url + path, body) as response:
            return response.read()

    def upload_images(self, paths: list[Path]) -> None:
        """Replace the page's images with `paths`."""
        self.send_request("clear", b"")
        for path in paths:
            self.send_request(f"images?name={path.name}", path.read_bytes())

    def fetch_estimate(self) -> float:
        """Return the seconds that the page announces for the next run."""
        while True:
            estimate = json.loads(self.send_request("estimate", b""))["estimate"]
            if estimate and estimate["status"] != "running":
                if estimate["error"]:
                    raise RuntimeError(estimate["error"]["message"])
                return estimate["seconds"]
            time.sleep(POLL_INTERVAL_SECONDS)

    def run_protection(self, cancel_fraction: float | None = None) -> State:
        """Start a run, cancel it at `cancel_fraction` if given, and return the final state."""
        state = json.loads(self.send_request("run", b""))
        while state["run"]["status"] == "running":
            if cancel_fraction and state["run"]["fraction"] >= cancel_fraction:
                self.send_request("cancel", b"")
            time.sleep(POLL_INTERVAL_SECONDS)
            state = json.loads(self.send_request("state"))
        if state["run"]["error"]:
            raise RuntimeError(state["run"]["error"]["message"])
        return state


def time_call[T](function: Callable[..., T], *args: object, **options: object) -> tuple[T, float]:
    """Return the result of `function(*args, **options)`, and its wall time in seconds."""
    start_time = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start_time


def compare_with_api(client: PageClient, paths: list[Path], output_directory: Path) -> str:
    """Protect `paths` through `client`, and through the API into `output_directory`."""
    # A separate cache, or the page would copy the API's finished cloaks.
    os.environ["METACLOAK_CACHE"] = str(output_directory.with_name("api-cache"))
    result, api_seconds = time_call(metacloak.protect, paths, output_directory, **OPTIONS)
    _, upload_seconds = time_call(client.upload_images, paths)
    estimated_seconds = client.fetch_estimate()
    state, page_seconds = time_call(client.run_protection)
    original_url = f"images/{state['images'][0]['id']}/original"
    _, original_seconds = time_call(client.send_request, original_url)
    content, download_seconds = time_call(client.send_request, "archive")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if any(archive.read(item.path.name) != item.path.read_bytes() for item in result.photos):
            raise RuntimeError("The page's download differs from the files that the API wrote.")
    return (
        f"API {api_seconds:.1f} s, page {page_seconds:.1f} s (estimate {estimated_seconds:.1f} s); "
        f"upload {upload_seconds:.2f} s, showing an original {original_seconds:.2f} s, "
        f"downloading all {download_seconds:.2f} s; the same bytes"
    )


def measure_resumed_estimate(client: PageClient, paths: list[Path]) -> str:
    """Cancel a longer run of `paths` through `client`, and compare the next estimate."""
    client.upload_images(paths)
    if client.run_protection(CANCEL_FRACTION)["run"]["status"] != "cancelled":
        raise RuntimeError("The run finished before it could be cancelled.")
    estimated_seconds = client.fetch_estimate()
    _, seconds = time_call(client.run_protection)
    return f"{seconds:.1f} s (estimate {estimated_seconds:.1f} s)"


def write_images(directory: Path, size: tuple[int, int], count: int) -> list[Path]:
    """Write `count` different images of about `size` to the new `directory`."""
    directory.mkdir()
    paths = [directory / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        write_test_image(path, (size[0] - index, size[1]))
    return paths


def print_measurements(client: PageClient, directory: Path) -> None:
    """Print a line for each of `IMAGE_SIZES` and for a resumed run, working in `directory`."""
    client.send_request("options", json.dumps({"preset": "standard"}).encode())
    # Not reported: the first run includes the imports and the class images on both sides.
    compare_with_api(client, write_images(directory / "warm-up", (64, 64), 1), directory / "out")
    for width, height in IMAGE_SIZES:
        paths = write_images(directory / str(width), (width, height), IMAGE_COUNT)
        figures = compare_with_api(client, paths, directory / f"out-{width}")
        print(f"{IMAGE_COUNT} photos of {width} x {height}: {figures}")
    paths = write_images(directory / "resumed", (640, 480), 12)
    figures = measure_resumed_estimate(client, paths)
    print(f"{len(paths)} photos of 640 x 480, resumed from {CANCEL_FRACTION:.0%}: {figures}")


def main() -> None:
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    command = [sys.executable, "-m", "metacloak", "serve", "--no-browser", *flags]
    with tempfile.TemporaryDirectory() as directory:
        os.environ["METACLOAK_CACHE"] = str(Path(directory, "page-cache"))
        command += ["--output", str(Path(directory, "page"))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[1]
                print_measurements(PageClient(url), Path(directory))
            finally:
                server.terminate()
                server.communicate()


if __name__ == "__main__":
    main()
