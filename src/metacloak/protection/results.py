"""What `protect` and `dry_run` return."""

from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from metacloak.config.methods import DEFAULT_METHOD, METHODS
from metacloak.config.settings import Settings
from metacloak.formatting import format_count, format_duration, format_size
from metacloak.imaging.discovery import Skipped
from metacloak.imaging.distortion import Distortion
from metacloak.imaging.reader import InputImage
from metacloak.protection.result_html import format_html

FaceBox = tuple[float, float, float]

_IN_MEMORY = "(in memory)"


@dataclass(frozen=True)
class Protected:
    """One protected image.

    Attributes:
        source: The input file, or None for an input in memory.
        path: The output file, or None without an output directory.
        size: The output's width and height in pixels.
        faces: The number of faces that were found and cloaked, or None if none were searched for.
        done_before: Whether an earlier run wrote the file, and this run left it unchanged.
        reused_from: The finished file whose cloak was copied or converted to `path`, or None.
        distortion: The visibility of the cloak in the output, or None unless this run made it.
        face_boxes: Each face's center x, center y and side in the output's pixels. Empty unless
            this run made the cloak.
    """

    source: Path | None
    path: Path | None
    size: tuple[int, int]
    faces: int | None = None
    done_before: bool = False
    reused_from: Path | None = None
    distortion: Distortion | None = None
    face_boxes: tuple[FaceBox, ...] = ()
    _image: Image.Image | None = field(default=None, repr=False)

    @property
    def image(self) -> Image.Image:
        """The protected pixels, from memory or read from `path`."""
        return self._image or InputImage(Path(self.path or ""), str(self.path)).load_pixels()


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """The attributes that `Result` and `Forecast` share.

    Attributes:
        not_protected: The files among the inputs or in the output directory that have no cloak.
        model: The names of the networks that the cloak targets, joined by ` + `.
        resolution: The training size that the cloak targets, in pixels; of several, the largest.
        method: The name of the method.
        preset: The name of the preset.
        settings: Every setting of the algorithm.
        class_name: What the subject is.
        device: The device of the optimization.
        warnings: Sentences to show to the user.
    """

    not_protected: list[Skipped]
    model: str
    resolution: int
    method: str
    preset: str
    settings: Settings = field(repr=False)
    class_name: str
    device: str
    warnings: list[str]

    def describe_config(self) -> str:
        """Return the model, the method, the radius and the number of steps in one phrase."""
        settings, details = self.settings, []
        if self.method != DEFAULT_METHOD:
            details.append(f"method {self.method}")
        if self.method in METHODS and METHODS[self.method].follows_preset:
            details.append(f"preset {self.preset}")
        if settings.colour_bound:
            details.append(f"colour bound {settings.colour_bound}")
        else:
            details.append(f"radius {settings.radius}")
        details.append(format_count(settings.steps, "step"))
        return f"{self.model} at {self.resolution} px ({', '.join(details)})"


@dataclass(frozen=True, kw_only=True)
class Result(RunMetadata):
    """The outputs of a run.

    Attributes:
        photos: The protected images, in the order of the inputs.
        seconds: The time that the run took.
        face_map: An image in the cache that marks the faces in the newly cloaked images, or None.
    """

    photos: list[Protected]
    seconds: float
    face_map: Path | None = None

    def _repr_html_(self) -> str:
        rows = []
        for protected in self.photos:
            status = "done before" if protected.done_before else "cloaked"
            if protected.reused_from:
                status = f"reused from {protected.reused_from}"
            psnr = protected.distortion.psnr if protected.distortion else None
            rows.append(
                {
                    "Input": protected.source or _IN_MEMORY,
                    "Output": protected.path or _IN_MEMORY,
                    "Size": "{} x {}".format(*protected.size),
                    "Faces": protected.faces,
                    "PSNR (higher is less visible)": None if psnr is None else f"{psnr:.1f} dB",
                    "Status": status,
                }
            )
        headline = f"{format_count(len(self.photos), 'photo')} protected."
        detail = f"Made for {self.describe_config()}, in {format_duration(self.seconds)}."
        return format_html(headline, detail, rows, self.not_protected, self.warnings)


@dataclass(frozen=True, kw_only=True)
class Forecast(RunMetadata):
    """The estimated cost of a run. Its warnings include what would stop the run on this machine.

    Attributes:
        flops: The floating-point operations, with any class images that are not in the cache.
        seconds: The estimated time from reading to writing, without downloads.
        peak_memory_bytes: The largest total size of the tensors on `device`.
        photo_memory_bytes: The main memory for the input files and one batch of perturbations.
        sources: The inputs that need a new cloak. An input in memory is None.
        faces: For each of `sources`, as `Protected.faces`.
        shortage: Why the surrogates would not fit in main memory, or None.
    """

    flops: int
    seconds: float
    peak_memory_bytes: int
    photo_memory_bytes: int
    sources: list[Path | None]
    faces: list[int | None]
    shortage: str | None

    def _repr_html_(self) -> str:
        rows = [
            {"Input": source or _IN_MEMORY, "Faces": face_count}
            for source, face_count in zip(self.sources, self.faces, strict=True)
        ]
        headline = (
            f"Cloaking {format_count(len(rows), 'photo')} would take about "
            f"{format_duration(self.seconds)} on {self.device}."
        )
        detail = (
            f"For {self.describe_config()}. Memory: {format_size(self.peak_memory_bytes)} for the "
            f"computation, and {format_size(self.photo_memory_bytes)} for the photos."
        )
        return format_html(headline, detail, rows, self.not_protected, self.warnings)
