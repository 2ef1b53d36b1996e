"""The registry of purifiers. To add one, write its function and give it an entry here."""

from dataclasses import KW_ONLY, dataclass

from metacloak.registry import FunctionReference, Registry, Spec

PurifierChain = tuple[str, ...]
"""Names of purifiers, in the order in which they are applied."""
NO_PURIFIER = "none"
DEFAULT_UPSCALER = "stabilityai/stable-diffusion-x4-upscaler"
LANCZOS = "lanczos"
"""The upscaler that is plain interpolation, and needs no model."""


@dataclass(frozen=True)
class PurifierSpec(Spec):
    """A purifier, and what its `PurifierContext` must hold."""

    function: FunctionReference
    """Takes an RGB PIL image, a `torch.Generator` and a `PurifierContext`. Returns an image."""
    description: str
    """One sentence for the report."""
    _: KW_ONLY
    uses_upscaler: bool = False
    uses_prompt: bool = False
    """Whether it prompts the upscaler with the class name."""
    uses_model: bool = False
    """Whether it runs the attacker's diffusion model."""
    uses_autoencoder: bool = False
    """Whether it runs a VAE other than the attacker's."""
    uses_face_detector: bool = False
    changes_geometry: bool = False
    """Whether the result shows another region, so that its pixels cannot be compared."""


PURIFIERS = Registry(
    "purifier",
    {
        "blur": PurifierSpec(
            "metacloak.purifiers.basic:apply_blur", "The photo is slightly blurred."
        ),
        "jpeg": PurifierSpec(
            "metacloak.purifiers.basic:apply_jpeg",
            "The photo is saved as a JPEG of medium quality.",
        ),
        "sr": PurifierSpec(
            "metacloak.purifiers.restoration:apply_super_resolution",
            "The photo is shrunk to a quarter of its size, and an upscaler enlarges it again.",
            uses_upscaler=True,
            uses_prompt=True,
        ),
        "tvm": PurifierSpec(
            "metacloak.purifiers.restoration:apply_total_variation",
            "The photo is shrunk to a thumbnail and smoothed, and an upscaler enlarges it again.",
            uses_upscaler=True,
            uses_prompt=True,
        ),
        "social": PurifierSpec(
            "metacloak.purifiers.basic:apply_social_upload",
            "The photo is shrunk if it is large, and compressed, as a social network would do.",
        ),
        "crop": PurifierSpec(
            "metacloak.purifiers.cropping:apply_corner_crop",
            "Two edges of the photo are cut off, so that it is no longer centered.",
            changes_geometry=True,
        ),
        "noisy-upscale": PurifierSpec(
            "metacloak.purifiers.restoration:apply_noisy_upscaling",
            "Random noise is added, and the photo goes through an upscaler to remove it.",
            uses_upscaler=True,
        ),
        "diffusion": PurifierSpec(
            "metacloak.purifiers.restoration:apply_diffusion",
            "Light noise is added, and the image model regenerates the photo's details.",
            uses_model=True,
        ),
        "subtract": PurifierSpec(
            "metacloak.purifiers.subtraction:apply_subtraction",
            "The cloak is estimated from its upsampling and the JPEG lattice, and subtracted.",
        ),
        "jpeg-half": PurifierSpec(
            "metacloak.purifiers.basic:apply_jpeg_halving",
            "The photo is saved as a JPEG of medium quality, and shrunk to half its size.",
        ),
        "adverse-cleaner": PurifierSpec(
            "metacloak.purifiers.basic:apply_adverse_cleaner",
            "The photo is smoothed with filters that keep its edges, as AdverseCleaner does.",
        ),
        "vae": PurifierSpec(
            "metacloak.purifiers.autoencoding:apply_autoencoder",
            "The photo is compressed and rebuilt by the autoencoder of another image model.",
            uses_autoencoder=True,
        ),
        "face-crop": PurifierSpec(
            "metacloak.purifiers.cropping:apply_face_crop",
            "The photo is cropped tightly to its largest face, or to its center if none is found.",
            uses_face_detector=True,
            changes_geometry=True,
        ),
        "grayscale": PurifierSpec(
            "metacloak.purifiers.basic:apply_grayscale", "The photo's color is removed."
        ),
    },
)


def parse_chain(text: str) -> PurifierChain:
    """Parse names joined by `+`, in any letter case. `none` alone is the empty chain."""
    chain = tuple(name.strip() for name in text.lower().split("+"))
    if chain == (NO_PURIFIER,):
        return ()
    for name in chain:
        PURIFIERS.get_spec(name)
    return chain


def format_chain(chain: PurifierChain) -> str:
    """Return the text that `parse_chain` reads as `chain`."""
    return "+".join(chain) or NO_PURIFIER


def uses_upscaler(chain: PurifierChain) -> bool:
    """Return whether a purifier in `chain` runs the upscaler."""
    return any(PURIFIERS[name].uses_upscaler for name in chain)


def uses_model(chain: PurifierChain) -> bool:
    """Return whether a purifier in `chain` runs the attacker's diffusion model."""
    return any(PURIFIERS[name].uses_model for name in chain)


def uses_autoencoder(chain: PurifierChain) -> bool:
    """Return whether a purifier in `chain` runs a VAE other than the attacker's."""
    return any(PURIFIERS[name].uses_autoencoder for name in chain)


def uses_face_detector(chain: PurifierChain) -> bool:
    """Return whether a purifier in `chain` locates faces."""
    return any(PURIFIERS[name].uses_face_detector for name in chain)


def uses_accelerator(chain: PurifierChain) -> bool:
    """Return whether a purifier in `chain` may run a network on the device."""
    return uses_upscaler(chain) or uses_model(chain) or uses_autoencoder(chain)


def changes_geometry(chain: PurifierChain) -> bool:
    """Return whether the output of `chain` shows another region than its input."""
    return any(PURIFIERS[name].changes_geometry for name in chain)
