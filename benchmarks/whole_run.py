"""Time `metacloak protect` on 12 MP images, by default with a full-size model of random weights."""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from full_size import add_model_arguments, open_model_directory
from isolation import describe_device, get_peak_resident_bytes, run_command, run_isolated
from photo import write_test_image

from metacloak.diffusion.devices import choose_device

NO_DOWNLOAD_OPTIONS = "--face-detector", "haar", "--set", "objectives.identity.weight=0"
"""The face models are on the hub, so the identity objective is disabled."""


class RunTiming(NamedTuple):
    seconds: float
    """Of the whole command, including imports, loading, reading and writing."""
    estimated_seconds: float
    """The estimate of `--dry-run`."""
    peak_host_bytes: int


def time_protect_command(
    model_directory: Path, device: str, image_count: int, steps: int, memory_limit: float | None
) -> RunTiming:
    """Run the command in a child process.

    Args:
        model_directory: The model.
        device: The value of `--device`.
        image_count: The number of 12 MP images.
        steps: The value of `--steps`.
        memory_limit: If given, this process allocates all free CUDA memory except this many GiB.
            The child's CUDA context counts toward the limit, as it does on a small card.
    """
    reservations = []
    if memory_limit:
        cuda_device = choose_device(device)
        free_bytes, _ = torch.cuda.mem_get_info(cuda_device)
        reserved_bytes = max(free_bytes - int(memory_limit * 2**30), 0)
        reservations.append(torch.empty(reserved_bytes, dtype=torch.uint8, device=cuda_device))
    with tempfile.TemporaryDirectory() as directory:
        os.environ["METACLOAK_CACHE"] = directory
        paths = [Path(directory, f"{index}.jpg") for index in range(image_count)]
        for seed, path in enumerate(paths):
            write_test_image(path, (4032, 3024), seed)
        arguments = ["protect", *paths, "--model", model_directory, "--device", device]
        arguments += ["--steps", steps, *NO_DOWNLOAD_OPTIONS]
        estimated_seconds = json.loads(run_command(*arguments, "--dry-run", "--json"))["seconds"]
        start_time = time.perf_counter()
        run_command(*arguments, "-o", Path(directory, "output"))
        seconds = time.perf_counter() - start_time
    return RunTiming(seconds, estimated_seconds, get_peak_resident_bytes(resource.RUSAGE_CHILDREN))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--images", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--memory-limit", type=float, metavar="GIB", help="of CUDA memory")
    arguments = parser.parse_args()
    with open_model_directory(arguments) as directory:
        options = arguments.device, arguments.images, arguments.steps, arguments.memory_limit
        timing = run_isolated(time_protect_command, directory, *options)
    limit = f" limited to {arguments.memory_limit:g} GiB" if arguments.memory_limit else ""
    print(
        f"{describe_device(arguments.device)}{limit}, {arguments.images} images, {arguments.steps} "
        f"steps: {timing.seconds:.0f} s ({timing.estimated_seconds:.0f} s estimated), "
        f"{timing.peak_host_bytes / 1e9:.1f} GB of host memory"
    )


if __name__ == "__main__":
    main()
