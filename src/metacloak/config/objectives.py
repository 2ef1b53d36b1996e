"""The registries of objectives and extra transforms. `cloak.objectives` has the functions."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from metacloak.registry import FunctionReference, Registry, Spec

IDENTITY = "identity"
"""The objective on face embeddings. Every other objective is on a diffusion model or its VAE."""
PORTRAIT_IDENTITY = "portrait-identity"
"""What replaces `IDENTITY` on a miniature, whose drawn faces no real recognizer knows."""


@dataclass(frozen=True)
class ObjectiveSpec(Spec):
    """An objective and what it needs. The defaults are safe for any function."""

    function: FunctionReference
    _: KW_ONLY
    needs_unet: bool = True
    reference: Literal["images", "latents"] | None = "images"
    """What it needs of the originals: `Batch.originals`, or their latents in `Batch.target`."""
    needs_target: bool = True
    """Whether `Batch.target` holds the latents of the target image."""
    supports_cuda_graph: bool = False


@dataclass(frozen=True)
class TransformSpec(Spec):
    """A differentiable transform that `Settings.extra_transforms` can name."""

    function: FunctionReference


def _make_spec(function_name: str, **fields: Any) -> ObjectiveSpec:
    """Unless `fields` differ, the function gets no originals and is recorded in a CUDA graph."""
    fields = {"reference": None, "supports_cuda_graph": True} | fields
    return ObjectiveSpec(f"metacloak.cloak.objectives:{function_name}", **fields)


OBJECTIVES = Registry(
    "objective",
    {
        "denoising": _make_spec("compute_denoising_objective", needs_target=False),
        "mist": _make_spec("compute_mist_objective"),
        "edit": _make_spec("compute_edit_objective", supports_cuda_graph=False),
        "ace": _make_spec("compute_ace_objective"),
        "encoder": _make_spec("compute_encoder_objective", needs_unet=False),
        "glaze": _make_spec(
            "compute_glaze_objective",
            needs_unet=False,
            reference="images",
            supports_cuda_graph=False,
        ),
        "pid": _make_spec(
            "compute_pid_objective", needs_unet=False, reference="images", needs_target=False
        ),
        "shift": _make_spec(
            "compute_shift_objective", needs_unet=False, reference="latents", needs_target=False
        ),
        PORTRAIT_IDENTITY: _make_spec(
            "compute_portrait_objective", needs_unet=False, reference="images", needs_target=False
        ),
        IDENTITY: ObjectiveSpec("metacloak.cloak.identity:IdentityObjective", needs_unet=False),
    },
)
TRANSFORMS = Registry[TransformSpec]("transform", {})
