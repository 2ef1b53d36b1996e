"""The settings of the algorithm. Letters in the docstrings are the paper's symbols.

Field names are public: they are the keys of `--set`, of `--json` and of stored cache keys.
"""

import math
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from metacloak.config.base import FrozenModel
from metacloak.config.objectives import IDENTITY, OBJECTIVES, TRANSFORMS
from metacloak.config.training import TrainingConfig


class TransformConfig(FrozenModel):
    """The distribution T of the transforms that a trainer applies to a resized image."""

    blur_kernel: int = Field(default=7, ge=1, le=31)
    """Width of the Gaussian blur in pixels, odd; 1 turns it off."""
    min_sigma: float = Field(default=0.1, gt=0)
    max_sigma: float = Field(default=2.0, gt=0)
    flip_chance: float = Field(default=0.5, ge=0, le=1)
    min_crop: float = Field(default=1.0, ge=0.1, le=1)
    """The side of the smallest random crop, as a fraction of the short side."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.blur_kernel % 2 == 0:
            raise ValueError("blur_kernel must be odd")
        if self.min_sigma > self.max_sigma:
            raise ValueError("min_sigma must not exceed max_sigma")
        return self


class UploadSimulationConfig(FrozenModel):
    """The edits that are sampled before the trainer's transforms. The paper samples none."""

    jpeg_chance: float = Field(default=0.0, ge=0, le=1)
    min_quality: int = Field(default=60, ge=1, le=95)
    crop_chance: float = Field(default=0.0, ge=0, le=1)
    min_crop: float = Field(default=0.8, ge=0.1, le=1)
    zoom: bool = False
    """Whether to detect faces, and to sample tight crops as well as the whole image."""
    head_crops: bool = True
    """With `zoom`, give every detected face its own crops. Otherwise tight crops are random."""


class ObjectiveTerm(FrozenModel):
    """The weight and the schedule of one objective."""

    weight: float = Field(default=1.0, ge=0)
    """Multiplies the objective's gradient after that is normalized. 0 disables the objective."""
    interval: int = Field(default=1, ge=1)
    """The objective is evaluated at every step whose index is a multiple of this."""


class VisibilityBudget(FrozenModel):
    """Limits on a perturbation's root mean square, as fractions of the radius. 1 disables each."""

    level: float = Field(default=1.0, gt=0, le=1)
    """Of its values, which sets the PSNR."""
    grain: float = Field(default=1.0, gt=0, le=1)
    """Of the fine detail that the image's own texture does not mask, which sets the SSIM."""


class Settings(FrozenModel):
    """Algorithm 1. The defaults are the paper's."""

    radius: int = Field(default=11, ge=1, le=255)
    """r, in grey levels."""
    colour_bound: float = Field(default=0.0, ge=0, le=0.5)
    """Above 0, the cloak is a color table within this fraction of the LUV range, in place of r."""
    objective: str = "denoising"
    objectives: dict[str, ObjectiveTerm] = Field(default={})
    """Further objectives, and the term of `objective` if that is not the default term."""
    vae: str | None = None
    """A VAE to use in place of each model's own."""
    face_model: str = "sface"
    """The recognizer of the identity objective: `sface`, or an ONNX file's path or hub id."""
    face_detector: str | None = None
    """`yunet`, `haar`, or a YuNet file's path or hub id. Default: `haar` only for a miniature."""
    face_level: float = Field(default=0.33, gt=0, le=1)
    """The limit on the identity objective's root mean square change, as a fraction of `radius`."""
    skin_radius_fraction: float = Field(default=1.0, ge=0, le=1)
    """With the identity objective, the fraction of `radius` that the others use on skin."""
    chroma_weight: float = Field(default=1.0, ge=0, le=1)
    """Multiplies the gradient's color component. At 0 the cloak changes only brightness."""
    target: Literal["pattern", "grey"] = "pattern"
    """The image whose latents a targeted objective aims at."""
    prompt: str | None = None
    """The prompt of a UNet objective if no surrogate is trained. Default: the subject's."""
    random_start: float = Field(default=0.0, ge=0)
    """The amplitude of the random initial perturbation, in grey levels."""
    step_size: float = Field(default=1.0, gt=0)
    """Alpha, in grey levels."""
    step_decay: float = Field(default=0.0, ge=0, le=1)
    """The fraction by which alpha has decayed at the last step."""
    momentum: float = Field(default=0.0, ge=0, lt=1)
    """The decay of the accumulated gradient. The faces' patterns have their own, 0.8."""
    steps: int = Field(default=24_000, ge=1)
    """The total steps for each image: C rounds of `steps_per_round`."""
    steps_per_round: int = Field(default=6, ge=1)
    surrogates: int = Field(default=5, ge=1)
    """M."""
    surrogates_per_round: int = Field(default=1, ge=1)
    """B."""
    pool_steps: int = Field(default=1000, ge=0)
    """N max: training steps of the pool's last surrogate."""
    look_ahead: int = Field(default=1, ge=0)
    """K."""
    surrogate_steps: int = Field(default=1, ge=0)
    """Training steps that a sampled surrogate keeps from its round (equation 8)."""
    reference: bool = False
    """The pool and the look-ahead train on other clean images, as in ASPL."""
    timestep_search: int = Field(default=0, ge=0)
    """Iterations of SimAC's search for the timesteps with large gradients."""
    transform_samples: int = Field(default=1, ge=1)
    """J."""
    transforms: TransformConfig = TransformConfig()
    extra_transforms: tuple[str, ...] = ()
    """Names of registered transforms, applied after `transforms`."""
    upload: UploadSimulationConfig = UploadSimulationConfig()
    format: Literal["png", "jpeg", "webp"] = "png"
    """The output format, whose compression the optimization simulates."""
    quality: int = Field(default=92, ge=50, le=100)
    """The encoder quality for the formats `jpeg` and `webp`."""
    budget: VisibilityBudget = VisibilityBudget()
    training: TrainingConfig = TrainingConfig()

    @field_validator("extra_transforms", mode="before")
    @classmethod
    def _split_names(cls, names: object) -> object:
        return names.replace(",", " ").split() if isinstance(names, str) else names

    @field_validator("format", mode="before")
    @classmethod
    def _normalize_format(cls, name: object) -> object:
        return name.lower().lstrip(".").replace("jpg", "jpeg") if isinstance(name, str) else name

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        for name in self.objective, *self.objectives:
            OBJECTIVES.get_spec(name)
        for name in self.extra_transforms:
            TRANSFORMS.get_spec(name)
        if not self.terms:
            raise ValueError("at least one objective must have a weight above 0")
        if IDENTITY in self.terms and self.colour_bound:
            raise ValueError("the identity objective cannot be combined with colour_bound")
        if not self.frame_terms and (self.trains_surrogates or self.timestep_search):
            raise ValueError(
                "the identity objective alone trains no surrogate; use the preset instant"
            )
        if self.surrogates_per_round > self.surrogates:
            raise ValueError("surrogates_per_round must not exceed surrogates")
        if self.surrogates_per_round > 1 and not self.trains_surrogates:
            raise ValueError("surrogates_per_round must be 1 where no surrogate is trained")
        if self.prompt is not None and self.trains_surrogates:
            raise ValueError("prompt applies only where no surrogate is trained")
        if self.training.adam_8bit:
            raise ValueError("adam_8bit is for victims: a pool cannot store its state")
        return self

    def _get_group(self, values: dict[str, Any], name: str) -> object:
        if name.startswith("objectives."):  # naming an objective adds it
            default_term = ObjectiveTerm().model_dump()
            return values["objectives"].setdefault(name.removeprefix("objectives."), default_term)
        return super()._get_group(values, name)

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"objectives"}))  # a dict is not hashable

    @property
    def terms(self) -> dict[str, ObjectiveTerm]:
        """Every enabled objective, by name."""
        terms = {self.objective: ObjectiveTerm()} | self.objectives
        if self.colour_bound and self.objective != IDENTITY:
            terms.pop(IDENTITY, None)  # a recoloring has no pattern for each face
        return {name: term for name, term in terms.items() if term.weight}

    @property
    def frame_terms(self) -> dict[str, ObjectiveTerm]:
        """The enabled objectives that use a diffusion model or its VAE, by name."""
        return {name: term for name, term in self.terms.items() if name != IDENTITY}

    @property
    def needs_unet(self) -> bool:
        """Whether the run needs a whole pipeline, and not only a VAE."""
        has_unet_objective = any(OBJECTIVES[name].needs_unet for name in self.terms)
        return bool(has_unet_objective or self.trains_surrogates or self.timestep_search)

    @property
    def detects_faces(self) -> bool:
        return self.upload.zoom or IDENTITY in self.terms

    @property
    def uses_sign_steps(self) -> bool:
        """Whether the radius is the only limit, under which the best step is a sign step."""
        return self.budget == VisibilityBudget()

    @property
    def trains_surrogates(self) -> bool:
        """Whether a surrogate is ever more than the pretrained model."""
        return bool(self.pool_steps or self.look_ahead or self.surrogate_steps)

    @property
    def trains_fully(self) -> bool:
        return self.trains_surrogates and self.training.trains_all_weights

    @property
    def surrogate_training(self) -> TrainingConfig:
        """`training`, without class images where nothing would use them."""
        return (
            self.training
            if self.trains_surrogates
            else self.training.apply_overrides({"class_images": 0})
        )

    @property
    def snapshot_count(self) -> int:
        """The number of stored surrogates. A single one without look-ahead needs no snapshot."""
        needs_snapshots = self.trains_surrogates and (self.surrogates > 1 or self.look_ahead)
        return self.surrogates if needs_snapshots else 0

    @property
    def round_count(self) -> int:
        """C. The last round is short if `steps` does not divide evenly."""
        return math.ceil(self.steps / self.steps_per_round)

    def get_cache_key_fields(self) -> dict[str, Any]:
        """Return the values that differ from the defaults, without those that have no effect."""
        values = self.model_dump(exclude_defaults=True)
        objectives = {k: v for k, v in values.get("objectives", {}).items() if k in self.terms}
        if self.objective not in self.terms:
            objectives[self.objective] = {"weight": 0}
        if objectives:
            values["objectives"] = objectives
        else:
            values.pop("objectives", None)
        if IDENTITY not in self.terms:
            values.pop("skin_radius_fraction", None)
        return values

    def scale_amplitude(self, factor: float) -> Self:
        """Return a copy whose radius, color bound and step size are multiplied by `factor`."""
        return self.apply_overrides(
            {
                "radius": round(factor * self.radius),
                "colour_bound": factor * self.colour_bound,
                "step_size": factor * self.step_size,
            }
        )

    def scale_to_steps(self, steps: int) -> Self:
        """Return the schedule scaled to `steps`. Class images and the search never grow."""
        resized = self.apply_overrides({"steps": steps})

        def scale_count(count: int) -> int:
            return math.ceil(count * resized.steps / self.steps)

        class_images = min(self.training.class_images, scale_count(self.training.class_images))
        search = min(self.timestep_search, scale_count(self.timestep_search))
        overrides = {"training.class_images": class_images, "timestep_search": search}
        return resized.apply_overrides(overrides | {"pool_steps": scale_count(self.pool_steps)})
