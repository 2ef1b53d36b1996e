"""One adapter for latent diffusion models that predict epsilon or v, on images in [0, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from metacloak.config.training import TrainingConfig
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.diffusion.sampling import (
    GUIDANCE_SCALE,
    XL_GUIDANCE_SCALE,
    denoise_latents,
    select_timesteps,
)
from metacloak.errors import NotFiniteError

_PROBE_SIDE_LENGTH = 32
"""The largest latent side length that `measure_noise_correlation` uses."""


class NoiseSample(NamedTuple):
    """The random variables of the denoising loss, with a row for each of N images."""

    posterior: Tensor
    """Standard normal, N x `latent_shape`. It samples the latents from the VAE's posterior."""
    timestep: Tensor
    """N integers, from 0 (almost no noise) to the last of `timesteps` (almost only noise)."""
    epsilon: Tensor
    """Standard normal, N x `latent_shape`. It is added to the latents."""


@dataclass(kw_only=True)
class LatentDiffusionModel(Autoencoder):
    """The networks of one Stable Diffusion pipeline, on a device."""

    unet: Any
    text_encoder: Any
    tokenizer: Any
    scheduler: Any
    """A diffusers `DDIMScheduler` with the pipeline's noise schedule."""
    text_encoder_2: Any = None
    """Only SDXL has this and `tokenizer_2`."""
    tokenizer_2: Any = None
    guides_from_zeros: bool = False
    """Whether the unconditional embedding is zeros, and not that of the empty prompt."""
    _token_cache: dict[tuple[str, ...], list[Tensor]] = field(default_factory=dict)

    @property
    def is_xl(self) -> bool:
        """Whether this is an SDXL pipeline."""
        return self.text_encoder_2 is not None

    @property
    def text_encoder_pairs(self) -> list[tuple[Any, Any]]:
        """Each tokenizer, with its text encoder."""
        pairs = [(self.tokenizer, self.text_encoder)]
        if self.is_xl:
            pairs.append((self.tokenizer_2, self.text_encoder_2))
        return pairs

    @property
    def networks(self) -> list[nn.Module]:
        return [self.unet, self.vae, *(encoder for _, encoder in self.text_encoder_pairs)]

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of the latents of a training image."""
        config = self.unet.config
        return config.in_channels, config.sample_size, config.sample_size

    @property
    def timesteps(self) -> Tensor:
        """Every timestep that the model was trained on."""
        return torch.arange(self.scheduler.config.num_train_timesteps)

    def get_trainable_networks(self, training: TrainingConfig) -> list[nn.Module]:
        """Return the networks that `training` changes, fully or with a LoRA."""
        if training.textual_inversion:
            return []
        if not training.text_encoder:
            return [self.unet]
        return [self.unet, *(encoder for _, encoder in self.text_encoder_pairs)]

    def embed_prompts(self, prompts: Sequence[str], indices: Tensor | None = None) -> Tensor:
        """Return prompts x tokens x features. SDXL's pooled embedding is one more token, padded.

        Args:
            prompts: The texts. Their token ids are cached on the device.
            indices: The rows of `prompts` to embed. Default: all.
        """
        token_ids = self._tokenize_prompts(tuple(prompts))
        if indices is not None:
            token_ids = [ids[indices] for ids in token_ids]
        with self._enable_autocast():
            outputs = [
                encoder(ids, output_hidden_states=self.is_xl)
                for ids, (_, encoder) in zip(token_ids, self.text_encoder_pairs, strict=True)
            ]
        text: Tensor = outputs[0].last_hidden_state
        if not self.is_xl:
            return text
        text = torch.cat([output.hidden_states[-2] for output in outputs], -1)
        pooled = outputs[1].text_embeds[:, None]
        return torch.cat([text, F.pad(pooled, (0, text.shape[-1] - pooled.shape[-1]))], 1)

    def sample_noise(
        self, count: int, generator: Generator, timesteps: Tensor | None = None
    ) -> NoiseSample:
        """Sample `count` rows on the CPU, so that they do not depend on the device.

        Args:
            count: The number of images.
            generator: A CPU generator.
            timesteps: The timesteps to choose from. Default: all.
        """
        posterior, epsilon = torch.randn(2, count, *self.latent_shape, generator=generator)
        timesteps = self.timesteps if timesteps is None else timesteps
        indices = torch.randint(len(timesteps), (count,), generator=generator)
        return NoiseSample(posterior, timesteps[indices], epsilon)

    def compute_denoising_error(self, moments: Tensor, text: Tensor, noise: NoiseSample) -> Tensor:
        """Return equation 1 for each image: the mean squared error of the UNet's output.

        Args:
            moments: The result of `encode`.
            text: The result of `embed_prompts`, with one row or a row for each image.
            noise: The random variables, on the model's device.
        """
        latents, noisy_latents = self._add_noise(moments, noise)
        output = self.run_unet(noisy_latents, noise.timestep, text)
        target = noise.epsilon
        if self.scheduler.config.prediction_type == "v_prediction":
            target = self.scheduler.get_velocity(latents, noise.epsilon, noise.timestep)
        return (output - target).square().mean((1, 2, 3))

    def predict_noise(self, moments: Tensor, text: Tensor, noise: NoiseSample) -> Tensor:
        """Return the estimate of epsilon. The arguments are those of `compute_denoising_error`."""
        _, noisy_latents = self._add_noise(moments, noise)
        output = self.run_unet(noisy_latents, noise.timestep, text)
        if self.scheduler.config.prediction_type == "v_prediction":
            # epsilon = sqrt(alpha) * v + sqrt(1 - alpha) * noisy_latents, which has this form.
            output = self.scheduler.add_noise(output, noisy_latents, noise.timestep)
        return output

    def run_unet(self, latents: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        """Return the UNet's output, epsilon or v, for noisy `latents` at `timesteps`.

        `text` is the result of `embed_prompts`, with one row or a row for each image.
        """
        latents, text, xl_inputs = (
            self._move_input(latents),
            text.expand(len(latents), -1, -1),
            None,
        )
        if self.is_xl:
            text, pooled = text[:, :-1], text[:, -1, : self.text_encoder_2.config.projection_dim]
            xl_inputs = {"text_embeds": pooled, "time_ids": self._build_time_ids(latents)}
        with self._enable_autocast():
            output: Tensor = self.unet(
                latents, timesteps.to(self.device), text, added_cond_kwargs=xl_inputs
            ).sample
        return output.float()

    def run_img2img(
        self, images: Tensor, text: Tensor, epsilon: Tensor, strength: float, step_count: int
    ) -> Tensor:
        """Add noise to `images` and remove it without guidance, differentiably. Not clamped.

        Args:
            images: NCHW, with sides that are multiples of `vae_scale_factor`.
            text: The result of `embed_prompts`.
            epsilon: The noise, with the shape of the latents.
            strength: The fraction of the schedule that is run.
            step_count: The steps of the whole schedule.
        """
        timesteps = select_timesteps(self.scheduler, step_count, strength)
        latents = self.scheduler.add_noise(self.encode(images)[:, 0], epsilon, timesteps[:1])
        return self.decode(denoise_latents(self.run_unet, self.scheduler, latents, timesteps, text))

    @torch.no_grad()
    def sample_images(
        self, prompt: str, count: int, step_count: int, generator: Generator
    ) -> Tensor:
        """Return `count` images of `prompt` on the CPU, from `step_count` guided DDIM steps."""
        latents = torch.randn(count, *self.latent_shape, generator=generator).to(self.device)
        text = self.embed_prompts(["", prompt]).repeat_interleave(count, 0)
        if self.guides_from_zeros:
            text[:count] = 0
        timesteps = select_timesteps(self.scheduler, step_count)
        scale = XL_GUIDANCE_SCALE if self.is_xl else GUIDANCE_SCALE
        latents = denoise_latents(self.run_unet, self.scheduler, latents, timesteps, text, scale)
        return self._finalize_images(self.decode(latents))

    @torch.no_grad()
    def regenerate_images(
        self, images: Tensor, strength: float, step_count: int, generator: Generator
    ) -> Tensor:
        """Return `run_img2img` with an empty prompt and noise from `generator`, on the CPU."""
        latent_size = [side // self.vae_scale_factor for side in images.shape[2:]]
        epsilon = torch.randn(len(images), self.latent_shape[0], *latent_size, generator=generator)
        text = self.embed_prompts([""])
        edited = self.run_img2img(images, text, epsilon.to(self.device), strength, step_count)
        return self._finalize_images(edited)

    @torch.no_grad()
    def measure_noise_correlation(self) -> float:
        """Return the output's projection on a pure-noise input: near 1 for epsilon, 0 for v."""
        channel_count, side_length, _ = self.latent_shape
        size = [min(side_length, _PROBE_SIDE_LENGTH)] * 2
        noise = torch.randn(1, channel_count, *size, generator=Generator().manual_seed(0))
        output = self.run_unet(noise, self.timesteps[-1:], self.embed_prompts([""])).cpu()
        return float((output * noise).sum() / noise.square().sum())

    def _tokenize_prompts(self, prompts: tuple[str, ...]) -> list[Tensor]:
        if prompts not in self._token_cache:
            self._token_cache[prompts] = [
                tokenizer(
                    list(prompts),
                    padding="max_length",
                    max_length=encoder.config.max_position_embeddings,
                    truncation=True,
                    return_tensors="pt",
                ).input_ids.to(self.device)
                for tokenizer, encoder in self.text_encoder_pairs
            ]
        return self._token_cache[prompts]

    def _add_noise(self, moments: Tensor, noise: NoiseSample) -> tuple[Tensor, Tensor]:
        """Return latents sampled from the posterior, before and after adding noise."""
        latents = moments[:, 0] + moments[:, 1] * noise.posterior
        return latents, self.scheduler.add_noise(latents, noise.epsilon, noise.timestep)

    def _build_time_ids(self, latents: Tensor) -> Tensor:
        """Return SDXL's conditioning: the original size, the crop offset and the target size.

        It is built on the device, because a CUDA graph cannot copy from the host.
        """
        size = [side * self.vae_scale_factor for side in latents.shape[2:]]
        ones = latents.new_ones(len(latents), dtype=torch.float32)
        return torch.stack([ones * value for value in (*size, 0, 0, *size)], 1)

    def _finalize_images(self, images: Tensor) -> Tensor:
        if not images.isfinite().all():
            raise NotFiniteError(
                f"The model {self.metadata.name!r} returned NaN or infinite pixels.",
                hint="Its weights may be damaged.",
            )
        return images.clamp(0, 1).cpu()

    def _enable_checkpointing(self) -> None:
        super()._enable_checkpointing()
        self.unet.enable_gradient_checkpointing()

    def _enable_autocast(self) -> torch.autocast:
        is_half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_half else None, enabled=is_half)
