"""Time the commands and the API on small and large inputs, and compare them with the targets.

Each row says whether it was measured on a GPU, measured on a CPU, or only counted. The inputs are
made from scikit-image's public-domain portrait, with sensor noise, and saved as JPEG.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from skimage.data import astronaut
from work import count_work

import metacloak
from metacloak import mini
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cost import image_costs, throughput
from metacloak.diffusion.devices import choose_device, get_device_name
from metacloak.faces.detection import load_face_detector
from metacloak.imaging.reader import InputImage

SAMPLE_DIRECTORY = mini.SAMPLES / "subject-1"
IMPORT_SCRIPT = (
    "from diffusers import AutoencoderKL, UNet2DConditionModel; "
    "from transformers import CLIPTextModel"
)
SMALL_SIZE, PHONE_SIZE, LARGE_SIZE, GROUP_SIZE = (640, 480), (4032, 3024), (8064, 6048), (1280, 960)


class InputCase(NamedTuple):
    label: str
    image_count: int
    size: tuple[int, int]
    face_grid: tuple[int, int] = 1, 1


INPUT_CASES = {
    "one": InputCase("1 photo, 0.3 MP", 1, SMALL_SIZE),
    "four": InputCase("4 photos, 0.3 MP", 4, SMALL_SIZE),
    "fifty": InputCase("50 photos, 0.3 MP", 50, SMALL_SIZE),
    "large": InputCase("1 photo, 48 MP", 1, LARGE_SIZE),
    "group": InputCase("1 photo, 30 faces", 1, GROUP_SIZE, (6, 5)),
}


class Row(NamedTuple):
    label: str
    result: str
    target: str
    basis: str


class Benchmark:
    """Each `measure_*` method yields the rows of one part."""

    def __init__(self, arguments: argparse.Namespace, directory: Path) -> None:
        self._arguments, self._directory = arguments, directory
        self._device = choose_device(arguments.device)
        self._basis = "measured on a CPU" if self._device.type == "cpu" else "measured on a GPU"
        self._model_basis = f"{self._basis}, `{arguments.model}`"
        self._read_clock = read_cpu_clock if arguments.cpu_time else time.perf_counter
        if arguments.cpu_time:  # the estimates must use the same clock
            throughput.perf_counter = image_costs.perf_counter = time.process_time

    def measure_step(self) -> Iterator[Row]:
        """Takes minutes on a CPU, at the size of Stable Diffusion 1.5."""
        import step
        from full_size import write_random_model

        model_directory = self._directory / "random-model"
        model_directory.mkdir()
        write_random_model(model_directory)
        plain, product = step.compare_loops(step.make_trial(model_directory, str(self._device)))
        basis = f"{self._basis}, random weights"
        speedup = f"{plain.image_seconds / product.image_seconds:.2f} times as fast"
        target = "1.5" if self._device.type == "cpu" else "3"
        yield Row("Image step, against a plain eager loop", speedup, target, basis)
        if product.graph_seconds:
            fraction = 1 - product.graph_seconds / product.image_seconds
            yield Row("Time outside the CUDA graph", f"{fraction:.0%}", "under 5%", basis)

    def measure_memory(self) -> Iterator[Row]:
        peak_bytes = count_work("sd15", "standard", micro_batch=0).peak_memory_bytes
        result = f"{peak_bytes / 2**30:.2f} GiB of tensors"
        yield Row("`standard` on a 4 GB card", result, "under 4 GiB", "counted")

    def measure_startup(self) -> Iterator[Row]:
        seconds = self._time_process("-c", IMPORT_SCRIPT)
        yield Row("Importing the model classes", f"{seconds:.1f} s", "", "measured on a CPU")
        target = "less than that; aim for 3 s"
        yield self._time_command("`doctor`", ["doctor", "--device", self._device], target)
        dry_run = ["protect", SAMPLE_DIRECTORY, *self._list_model_flags(), "--dry-run"]
        yield self._time_command("`protect --dry-run`", dry_run, target)

    def measure_setup(self) -> Iterator[Row]:
        """Time the decoding, the face detection and the perturbation, for a 512 px model."""
        detector_name, settings = (
            self._arguments.face_detector,
            metacloak.PRESETS["standard"].settings,
        )
        detect_faces = load_face_detector(detector_name or "yunet")

        def prepare_image(image: InputImage) -> None:
            faces = detect_faces(image.load_pixels())
            AdditivePerturbation(image.load_pixels(), 512, settings, faces)

        for label, size in ("0.3 MP", SMALL_SIZE), ("12 MP", PHONE_SIZE):
            (path,) = write_inputs(InputCase(label, 1, size), self._directory / label)
            image = InputImage(path, path.name)
            seconds = min(self._time_call(prepare_image, image) for _ in range(2))
            yield Row(
                f"Set-up of a photo, {label}", f"{seconds:.2f} s", "0.3 s", "measured on a CPU"
            )

    def measure_api(self) -> Iterator[Row]:
        """Time `protect` beside its dry run's estimate, after a run that imports the libraries."""
        options = {"model": self._arguments.model, "device": str(self._device)}
        options |= {"steps": self._arguments.steps, "face_detector": self._arguments.face_detector}
        metacloak.protect(Image.fromarray(astronaut()[:256, 100:356]), **options | {"steps": 1})
        for case, directory in self._iter_inputs():
            forecast = metacloak.dry_run(directory, **options)
            output_directory = self._directory / f"api-{directory.name}"
            seconds = self._time_call(metacloak.protect, directory, output_directory, **options)
            result = f"{seconds:.1f} s; estimate {forecast.seconds / seconds - 1:+.0%}"
            label = f"`protect()`, {case.label} ({sum(filter(None, forecast.faces))} found)"
            yield Row(label, result, "estimate within 30%", self._model_basis)

    def measure_protect(self) -> Iterator[Row]:
        """Time the command with an empty cache, and again when its outputs exist."""
        for case, directory in self._iter_inputs():
            os.environ["METACLOAK_CACHE"] = str(self._directory / f"cache-{directory.name}")
            output_directory = self._directory / f"command-{directory.name}"
            command = ["protect", directory, "-o", output_directory, *self._list_model_flags()]
            command += ["--steps", self._arguments.steps]
            command += self._list_face_flags("face_detector")
            yield self._time_command(f"`protect`, {case.label}", command)
            yield self._time_command(f"`protect`, {case.label}, done before", command)
            check = ["check", directory, output_directory, "-o", f"{output_directory}-report"]
            check += ["--vae", self._arguments.model, "--device", self._device]
            check += self._list_face_flags("face_detector", "face_model")
            yield self._time_command(f"`check`, {case.label}", check)

    def measure_demo(self) -> Iterator[Row]:
        os.environ["METACLOAK_CACHE"] = str(self._directory / "cache-demo")
        command = ["demo", "-o", self._directory / "demo", "--device", self._device]
        yield self._time_command("`demo`", command, "60 s")

    def measure_others(self) -> Iterator[Row]:
        yield self._time_command("`--help`", ["--help"])
        score = ["score", SAMPLE_DIRECTORY, "--reference", SAMPLE_DIRECTORY]
        yield self._time_command("`score`", [*score, "--metric", "mini-identity"])
        bench = ["bench", "table1", *self._list_model_flags(), "-o", self._directory / "bench"]
        yield self._time_command("`bench table1 --dry-run`", [*bench, "--dry-run"])

    def measure_methods(self) -> Iterator[Row]:
        for method in metacloak.METHODS:
            command = ["protect", SAMPLE_DIRECTORY, "-o", self._directory / f"method-{method}"]
            command += [*self._list_model_flags(), "--method", method]
            yield self._time_command(f"`protect --method {method}`", command)

    def _iter_inputs(self) -> Iterator[tuple[InputCase, Path]]:
        for name in self._arguments.inputs:
            directory = self._directory / name
            if not directory.exists():
                write_inputs(INPUT_CASES[name], directory)
            yield INPUT_CASES[name], directory

    def _list_model_flags(self) -> list[object]:
        return ["--model", self._arguments.model, "--device", self._device]

    def _list_face_flags(self, *names: str) -> list[str]:
        values = vars(self._arguments)
        return [f"--{name.replace('_', '-')}={values[name]}" for name in names if values[name]]

    def _time_command(self, label: str, arguments: list[object], target: str = "") -> Row:
        seconds = self._time_process("-m", "metacloak", *arguments)
        basis = self._model_basis if {"--model", "--vae"} & set(arguments) else self._basis
        return Row(label, f"{seconds:.1f} s", target, basis)

    def _time_process(self, *arguments: object) -> float:
        command = [sys.executable, *map(str, arguments)]

        def run_process() -> None:
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"{command} failed: {result.stderr}")

        return self._time_call(run_process)

    def _time_call(self, function: Callable[..., object], *args: object, **kwargs: object) -> float:
        start_time = self._read_clock()
        function(*args, **kwargs)
        return self._read_clock() - start_time


def read_cpu_clock() -> float:
    """Return the CPU seconds of this process and of its finished children."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + usage.ru_utime + usage.ru_stime


def write_inputs(case: InputCase, directory: Path) -> list[Path]:
    """Write the images of `case` to the new `directory`. Each has its own noise."""
    column_count, row_count = case.face_grid
    box = (0, 0, 448, 336) if case.face_grid == (1, 1) else (125, 30, 325, 210)
    tiled = np.tile(Image.fromarray(astronaut()).crop(box), (row_count, column_count, 1))
    pixels = np.asarray(Image.fromarray(tiled).resize(case.size)).clip(6, 249) - 6
    directory.mkdir()
    paths = [directory / f"{index}.jpg" for index in range(case.image_count)]
    for index, path in enumerate(paths):
        noise = np.random.default_rng(index).integers(13, size=pixels.shape, dtype=np.uint8)
        Image.fromarray(pixels + noise).save(path, quality=92)
    return paths


def main() -> None:
    parts = [name.removeprefix("measure_") for name in vars(Benchmark) if "measure_" in name]
    parser = argparse.ArgumentParser(description=__doc__)
    default_parts = [part for part in parts if part != "methods"]
    parser.add_argument("--parts", choices=parts, nargs="+", default=default_parts)
    parser.add_argument("--inputs", choices=INPUT_CASES, nargs="+", default=list(INPUT_CASES))
    parser.add_argument("--model", default="mini")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=30, help="for the parts api and protect")
    parser.add_argument("--face-detector", help="as the option of protect and check")
    parser.add_argument("--face-model", help="as the option of check")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="report CPU time, not elapsed time: for a busy machine, with OMP_NUM_THREADS=1",
    )
    arguments = parser.parse_args()
    clock = "CPU time" if arguments.cpu_time else "elapsed time"
    device_name = get_device_name(choose_device(arguments.device))
    print(f"{device_name}, {torch.get_num_threads()} threads, torch {torch.__version__}; {clock}\n")
    print("| | Result | Target | Basis |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["METACLOAK_CACHE"] = str(Path(directory, "cache"))
        benchmark = Benchmark(arguments, Path(directory))
        for part in arguments.parts:
            for row in getattr(benchmark, f"measure_{part}")():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
