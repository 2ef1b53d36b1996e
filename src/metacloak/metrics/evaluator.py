"""Load the requested metrics, record which are unavailable, and score with the others."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from PIL import Image

from metacloak.config.subject_class import is_person
from metacloak.dependencies import suppress_library_output
from metacloak.errors import InputError, MetricUnavailableError, NotFiniteError
from metacloak.imaging.reader import InputImage
from metacloak.metrics.preprocessing import limit_size
from metacloak.metrics.specs import LPIPS, METRICS, MetricBackend, Scorer, Scores
from metacloak.registry import resolve_function


@dataclass(frozen=True)
class MetricEvaluator:
    """The loaded metrics. Each requested one is in either `sources` or `unavailable`.

    Attributes:
        sources: For each available metric, its weights, library and definition version.
        unavailable: For each other metric, the cause and how to correct it.
    """

    sources: dict[str, str]
    unavailable: dict[str, str]
    _scorers: dict[str, Scorer] = field(repr=False)

    def score_images(self, images: Sequence[Image.Image]) -> Scores:
        """Return a finite score for each of `images`, by the name of each available metric."""
        if not images:
            return {name: [] for name in self._scorers}
        with suppress_library_output(), torch.no_grad():
            results = {scorer: scorer(images) for scorer in dict.fromkeys(self._scorers.values())}
        scores = {name: results[scorer][name] for name, scorer in self._scorers.items()}
        for name, values in scores.items():
            if not all(map(math.isfinite, values)):
                raise NotFiniteError(
                    f"The metric {name} returned a score that is not finite. Its weights "
                    f"({self.sources[name]}) may be damaged.",
                    hint="Download them again, or choose other `metrics`.",
                )
        return scores


def load_evaluator(
    names: Iterable[str], references: Sequence[Image.Image], class_name: str
) -> MetricEvaluator:
    """Load each backend now and once, so that no metric turns out to be missing after training.

    Args:
        names: Names in `METRICS`.
        references: Images of the subject, with which identity metrics compare.
        class_name: What the subject is.
    """
    if not references:
        raise InputError("Scoring needs at least 1 reference image of the subject, got 0.")
    backends = {name: _get_backend(name, class_name) for name in names}
    scorers: dict[MetricBackend, Scorer] = {}
    reasons: dict[MetricBackend, str] = {}
    for backend in dict.fromkeys(backends.values()):
        try:
            scorers[backend] = _load_scorer(backend, references, class_name)
        except MetricUnavailableError as error:
            reasons[backend] = str(error)
    available = {name: backend for name, backend in backends.items() if backend in scorers}
    return MetricEvaluator(
        {name: backend.get_source() for name, backend in available.items()},
        {name: reasons[backend] for name, backend in backends.items() if backend in reasons},
        {name: scorers[backend] for name, backend in available.items()},
    )


def load_subject_evaluator(
    names: Iterable[str], references: Iterable[InputImage], class_name: str
) -> MetricEvaluator:
    """Call `load_evaluator` with `names`, `class_name` and the shrunken `references`."""
    resized = [limit_size(image.load_pixels()) for image in references]
    return load_evaluator(names, resized, class_name)


def _get_backend(name: str, class_name: str) -> MetricBackend:
    if name == LPIPS and name not in METRICS:
        raise InputError(
            "lpips compares a protected photo with its original, and scores no generated image.",
            hint="Request it in an audit or a bench.",
        )
    return METRICS.get_spec(name).get_backend(class_name)


def _load_scorer(
    backend: MetricBackend, references: Sequence[Image.Image], class_name: str
) -> Scorer:
    if backend.needs_person and not is_person(class_name):
        raise MetricUnavailableError(f"It applies only to people, and the class is {class_name!r}.")
    # Building a network samples its initial weights from the global generator.
    with suppress_library_output(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        scorer: Scorer = resolve_function(backend.loader)(references, class_name)
    return scorer
