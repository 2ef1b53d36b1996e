"""The prompts of training images."""

SUBJECT_TOKEN = "sks"

_TEMPLATE_PREFIXES = (
    *(f"a {kind} of a" for kind in ("photo", "rendering", "close-up photo", "good photo")),
    *(f"a {kind} of the" for kind in ("photo", "rendition", "close-up photo", "good photo")),
    *(f"a {kind} photo of the" for kind in ("cropped", "dark", "bright")),
    *(f"a photo of a {adjective}" for adjective in ("clean", "dirty", "nice", "cool", "small")),
    *(f"a photo of the {adjective}" for adjective in ("cool", "clean", "nice", "small")),
    *(f"a photo of {words}" for words in ("my", "one", "the weird", "the large")),
    "the photo of a",
    "a cropped photo of a",
    "a rendition of a",
)
"""The 27 object templates of Textual Inversion (Gal et al., 2022)."""


def make_subject_prompt(class_name: str) -> str:
    """Return DreamBooth's prompt for a subject of `class_name`."""
    return f"a photo of {SUBJECT_TOKEN} {class_name}"


def make_class_prompt(class_name: str) -> str:
    """Return the prompt of the class images of `class_name`."""
    return f"a photo of a {class_name}"


def make_template_prompts(class_name: str) -> list[str]:
    """Return each of Textual Inversion's templates, filled with a subject of `class_name`."""
    return [f"{prefix} {SUBJECT_TOKEN} {class_name}" for prefix in _TEMPLATE_PREFIXES]
