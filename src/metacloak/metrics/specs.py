"""The registry of metrics, and the backend that computes each. Imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from importlib import metadata
from typing import Annotated, Any, Literal

from PIL.Image import Image
from pydantic import AfterValidator

from metacloak.config.fields import NameList
from metacloak.config.subject_class import is_person
from metacloak.errors import InputError
from metacloak.registry import FunctionReference, Registry, Spec, get_by_name

Scores = dict[str, list[float]]
"""A score for each image, by the metric's name."""
Scorer = Callable[[Sequence[Image]], Scores]

LPIPS = "lpips"
"""Can be requested like a metric, but compares a protected image with its original."""
RETINAFACE_FILENAME, VGG_FACE_FILENAME = "retinaface.pth", "vgg_face_weights.pth"


@dataclass(frozen=True)
class MetricBackend:
    """A loader and its weights, which may compute several metrics."""

    loader: FunctionReference
    """Takes the reference images and the class name, and returns a `Scorer`."""
    weights: str
    library: str | None = None
    _: KW_ONLY
    needs_person: bool = False
    definition_version: int = 1
    """Increment it when the scores change, so that no stage mixes two definitions."""

    def get_source(self) -> str:
        """Return what determines the scores. Stage keys and results contain this text."""
        source = self.weights
        if self.library:
            source += f" ({self.library} {metadata.version(self.library)})"
        if self.definition_version > 1:
            source += f", definition {self.definition_version}"
        return source


@dataclass(frozen=True)
class MetricSpec(Spec):
    """A metric, which gives one number for each generated image."""

    title: str
    meaning: str
    """One sentence for the report."""
    kind: Literal["identity", "quality"]
    backend: MetricBackend
    _: KW_ONLY
    higher_is_better: bool = True
    """For the attacker."""
    score_range: tuple[float, float] | None = None
    """The lowest and the highest possible score, or None if they are unknown."""
    object_backend: MetricBackend | None = None
    """Replaces `backend` if the subject is not a person."""

    def get_backend(self, class_name: str) -> MetricBackend:
        """Return the backend for a subject of the class `class_name`."""
        if self.object_backend and not is_person(class_name):
            return self.object_backend
        return self.backend


DINO = MetricBackend("metacloak.metrics.dino:load_scorer", "facebook/dinov2-small", "transformers")
CLIP = MetricBackend(
    "metacloak.metrics.clip:load_scorer", "openai/clip-vit-base-patch32", "transformers"
)
FACE_DETECTION = MetricBackend(
    "metacloak.metrics.faces:load_detection_scorer",
    RETINAFACE_FILENAME,
    "deepface",
    needs_person=True,
    definition_version=2,
)
FACE_MATCH = MetricBackend(
    "metacloak.metrics.faces:load_match_scorer",
    VGG_FACE_FILENAME,
    "deepface",
    needs_person=True,
    definition_version=2,
)
FACE_COSINE = MetricBackend(
    "metacloak.metrics.faces:load_cosine_scorer",
    f"{RETINAFACE_FILENAME} and {VGG_FACE_FILENAME}",
    "deepface",
    needs_person=True,
)
LIQE = MetricBackend(
    "metacloak.metrics.liqe:load_scorer", "LIQE.pt", "transformers", needs_person=True
)
CLIP_IQA = MetricBackend(
    "metacloak.metrics.clip_iqa:load_scorer",
    "timm/resnet50_clip.openai",
    "piq",
    definition_version=2,
)
BRISQUE = MetricBackend(
    "metacloak.metrics.brisque:load_scorer", "brisque_svm_weights.pt", "piq", definition_version=2
)
MINIATURE = MetricBackend(
    "metacloak.metrics.miniature:load_scorer", "the miniature's bundled judges"
)

_BUILTIN_METRICS = {
    "dino": MetricSpec(
        "DINOv2 similarity",
        "How much the picture looks like the reference photos to a general vision model.",
        "identity",
        DINO,
        score_range=(-1, 1),
    ),
    "sds": MetricSpec(
        "Subject detection (SDS)",
        "How sure a detector is that the picture shows any face, or any object of the class.",
        "quality",
        FACE_DETECTION,
        score_range=(-1, 1),
        object_backend=CLIP,
    ),
    "ims-vgg": MetricSpec(
        "Face match (IMS-VGG)",
        "How closely the face matches the reference photos, or -1 if it matches none of them.",
        "identity",
        FACE_MATCH,
        score_range=(-1, 1),
    ),
    "vgg-cosine": MetricSpec(
        "Face similarity (VGG-Face)",
        "How much the face looks like the one in the reference photos to a face recognizer.",
        "identity",
        FACE_COSINE,
        score_range=(-1, 1),
    ),
    "ims-clip": MetricSpec(
        "CLIP similarity (IMS-CLIP)",
        "How close the picture's content is to that of the reference photos.",
        "identity",
        CLIP,
        score_range=(-1, 1),
    ),
    "clip-iqa": MetricSpec(
        "Picture quality (CLIP-IQA)",
        "How likely the picture is to be called a good photo rather than a bad one.",
        "quality",
        CLIP_IQA,
        score_range=(0, 1),
    ),
    "clip-iqac": MetricSpec(
        "Subject quality (CLIP-IQAC)",
        "Whether the picture is a good photo of this kind of subject (1) or a bad one (-1).",
        "quality",
        CLIP,
        score_range=(-1, 1),
    ),
    "liqe": MetricSpec(
        "Human scene (LIQE)",
        "The fraction of pictures that a scene classifier labels as showing a human.",
        "quality",
        LIQE,
        score_range=(0, 1),
    ),
    "brisque": MetricSpec(
        "Distortion (BRISQUE)",
        "How unnatural the picture's fine detail is, from about 0 (clean) to 100 (distorted).",
        "quality",
        BRISQUE,
        higher_is_better=False,
    ),
    "mini-identity": MetricSpec(
        "Identity (miniature)",
        "How much the drawn face looks like the one in the reference portraits.",
        "identity",
        MINIATURE,
        score_range=(-1, 1),
    ),
    "mini-face": MetricSpec(
        "Face probability (miniature)",
        "How sure a small classifier is that the picture is a cleanly drawn face.",
        "quality",
        MINIATURE,
        score_range=(0, 1),
    ),
    "mini-useful": MetricSpec(
        "Usefulness (miniature)",
        "Identity times face probability: high only for a clean face that is the subject's.",
        "quality",
        MINIATURE,
        score_range=(-1, 1),
    ),
}
METRICS = Registry("metric", _BUILTIN_METRICS)


def validate_metric_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return `names`, or raise `InputError` if one is unknown."""
    for name in names:
        get_by_name("metric", name, dict.fromkeys([*METRICS, LPIPS]))
    return names


def split_metric_names(names: Sequence[str]) -> tuple[tuple[str, ...], bool]:
    """Return the valid `names` that score generated images, and whether `LPIPS` is among them."""
    has_lpips = LPIPS in names and LPIPS not in METRICS  # a plugin may have this name
    return tuple(name for name in names if name in METRICS), has_lpips


MetricNames = Annotated[NameList, AfterValidator(validate_metric_names)]


def list_default_metrics(miniature: bool) -> list[str]:
    """Return every metric, omitting the miniature's own unless `miniature`."""
    return [name for name, spec in METRICS.items() if miniature or spec.backend != MINIATURE]


def get_verdict_metrics(class_name: str, miniature: bool) -> tuple[str, str]:
    """Return the default identity metric and quality metric of an audit.

    Args:
        class_name: What the subject is.
        miniature: Whether the attacker's model is a miniature.
    """
    if not is_person(class_name):
        return "dino", "clip-iqac"
    return ("mini-identity", "mini-face") if miniature else ("vgg-cosine", "clip-iqac")


def make_plugin_metric(
    name: str,
    description: str,
    function: Callable[..., Any],
    version: str,
    *,
    identity: bool = False,
) -> MetricSpec:
    """Return the entry for a registered function.

    Args:
        name: The metric's name.
        description: One sentence for the report.
        function: Takes the generated and the reference images, and returns a score for each
            generated one. A higher score is better for the attacker.
        version: A digest of the function's code.
        identity: Whether it measures identity, so that it can decide an audit's verdict.
    """
    weights = f"your own code, version {version[:12]}"
    backend = MetricBackend(partial(_load_plugin_scorer, name, function), weights)
    kind: Literal["identity", "quality"] = "identity" if identity else "quality"
    return MetricSpec(name, description, kind, backend, version=version)


def _load_plugin_scorer(
    name: str, function: Callable[..., Any], references: Sequence[Image], class_name: str
) -> Scorer:
    def score_images(images: Sequence[Image]) -> Scores:
        values = [float(value) for value in function(images, references)]
        if len(values) != len(images):
            raise InputError(
                f"The metric {name} returned {len(values)} scores for {len(images)} images."
            )
        return {name: values}

    return score_images
