"""The settings of fine-tuning, which surrogates and victims share."""

from typing import Self

from pydantic import Field, model_validator

from metacloak.config.base import FrozenModel


class TrainingConfig(FrozenModel):
    """The settings of DreamBooth, LoRA or Textual Inversion. The defaults are the paper's."""

    lora_rank: int = Field(default=0, ge=0)
    """0 trains every weight."""
    textual_inversion: bool = False
    """Train only the embedding of the subject's token."""
    adam_8bit: bool = False
    """Use bitsandbytes' 8-bit AdamW."""
    learning_rate: float = Field(default=5e-7, gt=0)
    """Beta."""
    batch_size: int = Field(default=2, ge=1)
    """Subject images in a step. As many class images are added."""
    text_encoder: bool = True
    """Train the text encoders as well as the UNet."""
    prior_weight: float = Field(default=1.0, ge=0)
    """Lambda, the weight of the class images' loss."""
    class_images: int = Field(default=200, ge=0)
    """0 disables prior preservation."""
    sampling_steps: int = Field(default=50, ge=1, le=500)
    """Denoising steps for each class image."""
    posterior_mean: bool = False
    """Train on the mean of the VAE's posterior, not on a sample of it."""
    prompt_templates: bool = False
    """Caption each subject image with a random one of Textual Inversion's templates."""
    token_learning_rate: float = Field(default=0.0, ge=0)
    """Above 0, a new embedding for the subject's token is also trained, at this rate."""
    optimizer_reset_interval: int = Field(default=0, ge=0)
    """Above 0, AdamW's state is cleared after this many steps."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.textual_inversion and self.token_learning_rate:
            raise ValueError("textual_inversion uses learning_rate, not token_learning_rate")
        if self.adam_8bit and self.optimizer_reset_interval:
            raise ValueError("adam_8bit cannot be combined with optimizer_reset_interval")
        return self

    @property
    def trains_all_weights(self) -> bool:
        """Whether the model's own weights are trained."""
        return not (self.lora_rank or self.textual_inversion)

    @property
    def trains_text(self) -> bool:
        """Whether training changes the embedding of a prompt."""
        return bool(self.text_encoder or self.textual_inversion or self.token_learning_rate)

    @property
    def class_image_count(self) -> int:
        """The class images that training uses."""
        return self.class_images if self.prior_weight else 0
