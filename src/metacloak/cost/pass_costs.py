"""The work of each kind of pass through a model, from the counts of its networks."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Self

from metacloak.config.objectives import OBJECTIVES, PORTRAIT_IDENTITY
from metacloak.config.training import TrainingConfig
from metacloak.cost import networks
from metacloak.cost.autoencoders import count_autoencoder
from metacloak.cost.networks import Config, NetworkCost

EDIT_UNET_PASS_COUNT = 4
_ATTENTION_BACKWARD_FACTOR = 2.5
"""Fused attention has five matrix products in its backward pass, and two in its forward pass."""
_LAYERS_PER_LORA = 4
"""Two linear layers, a scaling and a sum."""
_PORTRAIT_CONVOLUTIONS = (
    (3, 32, 4, 1),
    (32, 32, 3, 1),
    (32, 64, 3, 2),
    (64, 64, 3, 1),
    (64, 80, 3, 2),
)
_PORTRAIT_COPY_COUNT = 4
_OPTIMIZER_PASS_COUNT = 2
"""Passes over the trained weights to clear, check, clip and apply their gradients."""


@dataclass(frozen=True)
class PassCost:
    """An amount of work. `Throughput` has the time for one unit of each field."""

    flops: float = 0
    """Of convolutions, matrix products and attention, as torch's FLOP counter defines them."""
    winograd_flops: float = 0
    """The part of `flops` that `WinogradConv2d` computes with fewer multiplications."""
    element_count: float = 0
    """Of the activations that normalizations and other memory-bound layers process."""
    call_count: float = 0
    """Of layers, forward or backward. Each call has an overhead that batching does not reduce."""
    copied_bytes: float = 0
    """Between the host and the device."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> Self:
        return type(self)(*(value * factor for value in astuple(self)))

    def for_batch(self, row_count: int, micro_batch_size: int) -> Self:
        """Return the work for `row_count` inputs, of which `micro_batch_size` share a call."""
        pass_count = math.ceil(row_count / micro_batch_size)
        return replace(self * row_count, call_count=self.call_count * pass_count)


FACE_GRADIENT = PassCost(flops=1e9, element_count=8e6, call_count=60)
"""One step on one face, in batches of four. Measured with MobileFaceNet, not counted."""


def count_training_rows(training: TrainingConfig) -> int:
    """Return the number of subject images and class images in one step of `training`."""
    return training.batch_size * (2 if training.class_image_count else 1)


@dataclass(frozen=True)
class ModelCost:
    """The counts of a pipeline's networks. A bare VAE has an empty `unet` and `text_encoder`."""

    resolution: int
    encoder: NetworkCost
    decoder: NetworkCost
    unet: NetworkCost
    text_encoder: NetworkCost
    uses_winograd: bool = False
    """Whether the convolutions of frozen networks are replaced."""
    is_trainable: bool = False
    """Whether the UNet and the text encoders are loaded for full fine-tuning."""
    gradient_checkpointing: bool = False
    micro_batch_size: int = 1

    @classmethod
    def from_configs(cls, configs: Mapping[str, Config], resolution: int) -> Self:
        """Count the networks in `configs`, whose keys are the directory names of a pipeline."""
        text_configs = [configs[part] for part in sorted(configs) if part.startswith("text")]
        unet = NetworkCost()
        if "unet" in configs:
            unet = networks.count_unet(configs["unet"], networks.get_prompt_length(text_configs[0]))
        return cls(
            resolution,
            *count_autoencoder(configs["vae"], resolution),
            unet,
            networks.count_text_encoders(text_configs),
        )

    def has_winograd_layers(self, network: NetworkCost) -> bool:
        """Return whether the convolutions of `network`, one of this model's, are replaced."""
        return self.uses_winograd and not (self.is_trainable and network is self.unet)

    def list_objective_networks(self, objective: str) -> list[NetworkCost]:
        """Return the networks that the gradient of `objective` passes through, with repeats.

        A plugin's objective is taken to call the encoder once, and the UNet once.
        """
        if objective == PORTRAIT_IDENTITY:
            return [_count_portrait_recognizer()]
        if objective == "edit":
            return [self.encoder, *[self.unet] * EDIT_UNET_PASS_COUNT, self.decoder]
        return [self.encoder, self.unet] if OBJECTIVES[objective].needs_unet else [self.encoder]

    def count_trainable_parameters(self, training: TrainingConfig) -> int:
        """Return the number of weights that `training` changes, apart from a token's vector."""
        if training.textual_inversion:
            return 0
        trained = [self.unet, self.text_encoder] if training.text_encoder else [self.unet]
        if training.lora_rank:
            return training.lora_rank * sum(network.lora_parameter_count for network in trained)
        return sum(network.parameter_count for network in trained)

    def count_snapshot_bytes(self, training: TrainingConfig) -> int:
        """Return the size of the float32 weights that `training` changes, with AdamW's moments."""
        return 3 * 4 * self.count_trainable_parameters(training)

    def count_encoding(self, image_count: float = 1) -> PassCost:
        """Return the work of encoding `image_count` images, one at a time."""
        return self._count_forward(self.encoder) * image_count

    def count_gradients(self, objective: str, view_count: int) -> PassCost:
        """Return the work of the gradients of `objective` for `view_count` transformed images."""
        cost = self._count_view() * 2
        for network in self.list_objective_networks(objective):
            cost += self._count_forward(network) + self._count_backward(network)
        if objective == "pid":  # it encodes the original too
            cost += self.count_encoding()
        if OBJECTIVES[objective].reference == "images":
            cost += self._count_view()
        return cost.for_batch(view_count, self.micro_batch_size)

    def count_sampling(self, step_count: int, image_count: int = 1) -> PassCost:
        """Return the work of generating one batch of `image_count` images, with guidance."""
        step = self._count_forward(self.unet).for_batch(2 * image_count, 2 * image_count)
        prompts = self._count_forward(self.text_encoder).for_batch(2, 2)
        decoding = self._count_forward(self.decoder).for_batch(image_count, image_count)
        return prompts + step * step_count + decoding

    def count_training_step(self, training: TrainingConfig) -> PassCost:
        """Return the work of one step of `training`, with the encoding of its images."""
        row_count = count_training_rows(training)
        unet = self._count_training_pass(self.unet, training, training.trains_text)
        cost = unet.for_batch(row_count, self.micro_batch_size)
        if training.trains_text:  # each pass embeds the subject prompt and the class prompt
            text = self._count_training_pass(self.text_encoder, training, False).for_batch(2, 2)
            cost += text * math.ceil(row_count / self.micro_batch_size)
        cost += (self._count_view() + self.count_encoding()) * training.batch_size
        parameter_count = self.count_trainable_parameters(training)
        return cost + PassCost(element_count=_OPTIMIZER_PASS_COUNT * parameter_count)

    def _count_view(self) -> PassCost:
        """Return the work of sampling the transforms of one image. Measured, not counted."""
        return PassCost(element_count=30 * 3 * self.resolution**2, call_count=40)

    def _count_forward(self, network: NetworkCost) -> PassCost:
        return PassCost(
            network.weight_flops + network.context_flops + network.attention_flops,
            network.winograd_flops if self.has_winograd_layers(network) else 0,
            network.saved_element_count,
            network.layer_count,
        )

    def _count_backward(self, network: NetworkCost) -> PassCost:
        """Return the work of the gradient with respect to the input alone."""
        forward = self._count_forward(network)
        flops = network.weight_flops + _ATTENTION_BACKWARD_FACTOR * network.attention_flops
        backward = replace(forward, flops=flops)
        return backward + forward if self.gradient_checkpointing else backward

    def _count_training_pass(
        self, network: NetworkCost, training: TrainingConfig, trains_context: bool
    ) -> PassCost:
        cost = self._count_forward(network) + self._count_backward(network)
        if trains_context:
            cost += PassCost(network.context_flops)
        if training.trains_all_weights:
            weight_flops = network.weight_flops + network.context_flops
            return cost + PassCost(weight_flops, call_count=network.layer_count / 2)
        if training.textual_inversion:
            return cost
        call_count = 2 * _LAYERS_PER_LORA * network.lora_layer_count
        return cost + PassCost(3 * training.lora_rank * network.lora_flops, call_count=call_count)


def _count_portrait_recognizer() -> NetworkCost:
    """Count the miniature's recognizer, for the shifted copies of an image that share a call."""
    cost = NetworkCost()
    area = _PORTRAIT_COPY_COUNT * 16**2
    for in_channels, out_channels, kernel_size, stride in _PORTRAIT_CONVOLUTIONS:
        area //= stride**2
        cost.add_convolution(in_channels, out_channels, area, kernel_size, stride)
        cost.add_normalization(out_channels, area)
        cost.add_activation(out_channels * area)
    return cost
