"""DreamBooth, LoRA and Textual Inversion, for the defender's surrogates and for the attacker."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn

from metacloak.config.training import TrainingConfig
from metacloak.dependencies import import_extra, preload_bitsandbytes
from metacloak.diffusion.adapters import add_lora, add_subject_token
from metacloak.diffusion.model import LatentDiffusionModel, NoiseSample
from metacloak.diffusion.prompts import (
    make_class_prompt,
    make_subject_prompt,
    make_template_prompts,
)

ImageSampler = Callable[[Generator], Tensor]
"""Returns one image as a CHW training square, under newly sampled transforms."""

TrainingImages = Sequence[ImageSampler] | Tensor
"""A sampler for each image; or, for images that are never transformed, their posterior moments."""

Snapshot = list[Tensor]

WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 1.0
_ENCODING_CACHE_SIZE = 8
_SUBJECT_INDEX, _CLASS_INDEX, _FIRST_TEMPLATE_INDEX = range(3)
"""The order of a trainer's prompts."""


class Trainer:
    """Fine-tunes `model` in place. Its weights require gradients only during `step`."""

    def __init__(
        self,
        model: LatentDiffusionModel,
        training: TrainingConfig,
        class_name: str,
        class_moments: Sequence[Tensor],
        generator: Generator,
    ) -> None:
        """Add any adapters to `model`, and create the optimizer.

        Args:
            model: For full fine-tuning, it must have been loaded with `trainable=True`.
            training: The settings.
            class_name: The noun in the prompts.
            class_moments: The posterior moments of each class image. Empty for no prior.
            generator: Initializes a LoRA.
        """
        self.model = model
        self._training, self._class_moments = training, class_moments
        self._prompts = [make_subject_prompt(class_name), make_class_prompt(class_name)]
        if training.prompt_templates:
            self._prompts += make_template_prompts(class_name)
        self._cached_embeddings: Tensor | None = None
        self._cached_encodings: deque[tuple[Tensor, Tensor]] = deque(maxlen=_ENCODING_CACHE_SIZE)
        network_weights = _select_network_weights(model, training, generator)
        tokens = []
        if training.textual_inversion or training.token_learning_rate:
            tokens = [add_subject_token(*pair, class_name) for pair in model.text_encoder_pairs]
        self.weights = [*network_weights, *tokens]
        if any(weight.dtype != torch.float32 for weight in self.weights):
            raise ValueError("full fine-tuning needs a model loaded with trainable=True")
        model.gradient_runner.clear_cuda_graphs()
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)  # CUDA graphs write to this address
        groups = _group_weights(model, training, network_weights, tokens)
        self._state: list[Tensor] = [weight.detach() for weight in self.weights]
        if training.adam_8bit:
            self.optimizer = import_adam_8bit()(groups, weight_decay=WEIGHT_DECAY)
        else:
            self.optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
            self._state += self._initialize_optimizer_state()

    @torch.no_grad()
    def embed_subject_prompt(self) -> Tensor:
        """Return the subject prompt's embedding under the current weights, as one row."""
        return self._get_embeddings()[_SUBJECT_INDEX, None]

    def step(self, images: TrainingImages, generator: Generator) -> float:
        """Take one AdamW step on equation 3, over a batch of `images`, and return the loss."""
        batch = self._sample_batch(images, generator)
        self._reset_optimizer_if_due()
        for weight in self.weights:
            weight.requires_grad_(True)
        try:
            loss = self.model.gradient_runner.compute_weight_gradients(
                self._compute_losses, self.weights, *batch
            )
            supports_foreach = self.model.device.type != "mps"
            nn.utils.clip_grad_norm_(self.weights, MAX_GRADIENT_NORM, foreach=supports_foreach)
            self.optimizer.step()
        finally:
            for weight in self.weights:
                weight.requires_grad_(False)
        self._invalidate_embeddings()
        return loss

    def take_snapshot(self) -> Snapshot:
        """Return a copy of the weights and AdamW's state: on the host, unless they are adapters."""
        device = "cpu" if self._training.trains_all_weights else self.model.device
        return [tensor.to(device, copy=True) for tensor in self._state]

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Copy `snapshot`, a result of `take_snapshot`, into the weights and AdamW's state."""
        torch._foreach_copy_(self._state, snapshot)
        self._invalidate_embeddings()

    def _initialize_optimizer_state(self) -> list[Tensor]:
        """Create the state before the first step, so that every snapshot has the same layout."""
        tensors: list[Tensor] = []
        for weight in self.weights:
            self.optimizer.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            tensors += self.optimizer.state[weight].values()
        return tensors

    def _reset_optimizer_if_due(self) -> None:
        """Use AdamW's own step count, which is part of each snapshot."""
        interval = self._training.optimizer_reset_interval
        if interval and self.optimizer.state[self.weights[0]]["step"] >= interval:
            torch._foreach_zero_(self._state[len(self.weights) :])

    @torch.no_grad()
    def _sample_batch(self, images: TrainingImages, generator: Generator) -> list[Tensor]:
        """Return the arguments of `_compute_losses`: subject rows, and then any class rows."""
        model, batch_size = self.model, self._training.batch_size
        indices = _sample_indices(len(images), batch_size, generator)
        if isinstance(images, Tensor):
            moments = list(images[indices])
        else:
            moments = [self._encode_image(images[index](generator)) for index in indices]
        if self._class_moments:
            indices = _sample_indices(len(self._class_moments), batch_size, generator)
            moments += [self._class_moments[index].to(model.device) for index in indices]
        prompt_indices = torch.full((len(moments),), _CLASS_INDEX)
        prompt_indices[:batch_size] = _SUBJECT_INDEX
        if self._training.prompt_templates:
            bounds = _FIRST_TEMPLATE_INDEX, len(self._prompts)
            prompt_indices[:batch_size].random_(*bounds, generator=generator)
        noise = model.sample_noise(len(moments), generator)
        if self._training.posterior_mean:
            noise.posterior.zero_()
        return [torch.stack(moments), prompt_indices, *noise]

    def _encode_image(self, image: Tensor) -> Tensor:
        """Untransformed images recur. Each is encoded alone, so a cache hit changes no bit."""
        for cached_image, moments in self._cached_encodings:
            if (cached_image == image).all():
                return moments
        moments = self.model.gradient_runner.forward(self.model.encode, image[None])[0]
        self._cached_encodings.append((image.clone(), moments))
        return moments

    def _compute_losses(self, moments: Tensor, prompt_indices: Tensor, *noise: Tensor) -> Tensor:
        training = self._training
        if not training.trains_text:
            text = self._get_embeddings()[prompt_indices]
        elif training.prompt_templates:
            text = self.model.embed_prompts(self._prompts, prompt_indices)
        else:
            text = self.model.embed_prompts(self._prompts)[prompt_indices]
        errors = self.model.compute_denoising_error(moments, text, NoiseSample(*noise))
        loss_weights = 1 + (training.prior_weight - 1) * (prompt_indices == _CLASS_INDEX)
        return errors * loss_weights / training.batch_size

    def _get_embeddings(self) -> Tensor:
        if self._cached_embeddings is None:
            self._cached_embeddings = self.model.embed_prompts(self._prompts)
        return self._cached_embeddings

    def _invalidate_embeddings(self) -> None:
        if self._training.trains_text:
            self._cached_embeddings = None


def import_adam_8bit() -> Callable[..., torch.optim.Optimizer]:
    """Return bitsandbytes' 8-bit AdamW class, or raise `MissingDependencyError`."""
    preload_bitsandbytes()
    optimizers = import_extra("bitsandbytes.optim", "adam8bit")
    optimizer_class: Callable[..., torch.optim.Optimizer] = optimizers.AdamW8bit
    return optimizer_class


def _select_network_weights(
    model: LatentDiffusionModel, training: TrainingConfig, generator: Generator
) -> list[nn.Parameter]:
    """Return every weight of the trained networks, or those of a new LoRA on them."""
    weights: list[nn.Parameter] = []
    for network in model.get_trainable_networks(training):
        if training.lora_rank:
            weights += add_lora(network, training.lora_rank, generator)
        else:
            weights += network.parameters()
    return weights


def _group_weights(
    model: LatentDiffusionModel,
    training: TrainingConfig,
    network_weights: list[nn.Parameter],
    tokens: list[nn.Parameter],
) -> list[dict[str, Any]]:
    """Return the optimizer's parameter groups, each with its learning rate."""
    metadata = model.metadata
    rate = training.learning_rate * metadata.learning_rate_scale
    token_rate = training.token_learning_rate * metadata.learning_rate_scale or rate
    table_ids = {id(pair[1].get_input_embeddings().weight) for pair in model.text_encoder_pairs}
    tables = [weight for weight in network_weights if id(weight) in table_ids]
    other_weights = [weight for weight in network_weights if id(weight) not in table_ids]
    groups = [
        {"params": other_weights, "lr": rate},
        {"params": tables, "lr": rate * metadata.token_table_scale},
        {"params": tokens, "lr": token_rate},
    ]
    return [group for group in groups if group["params"]]


def _sample_indices(item_count: int, batch_size: int, generator: Generator) -> list[int]:
    """Sample without replacement. If `batch_size` is above `item_count`, items repeat evenly."""
    order = torch.randperm(max(item_count, batch_size), generator=generator)
    return (order[:batch_size] % item_count).tolist()
