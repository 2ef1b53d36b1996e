"""The peak size of a protection run's tensors, and whether its surrogates fit on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from metacloak.config.settings import Settings
from metacloak.config.training import TrainingConfig
from metacloak.cost.model_info import ModelInfo
from metacloak.cost.networks import NetworkCost
from metacloak.cost.pass_costs import ModelCost, count_training_rows
from metacloak.diffusion.devices import get_free_host_memory
from metacloak.diffusion.latent_format import LatentFormat

FACE_BATCH_BYTES = 400 * 10**6
"""The tensors of one batch of faces. Measured with MobileFaceNet, not counted."""
_FLOAT32_BYTES = 4
_BACKWARD_COPY_COUNT, _CHECKPOINT_COPY_COUNT, _INFERENCE_COPY_COUNT = 2, 5, 4
"""The live copies of the largest activation, beside the stored activations."""


class MemoryUse(NamedTuple):
    """The tensors of one model on the device."""

    persistent_bytes: int
    """Weights, optimizer state and stored surrogates."""
    transient_bytes: int
    """What its largest pass adds."""


def count_weight_bytes(model: ModelInfo, dtype: torch.dtype, is_trainable: bool) -> int:
    """Return the size of `model` at `dtype`. If it `is_trainable`, all but the VAE is float32."""
    cost = model.cost
    vae_count = cost.encoder.parameter_count + cost.decoder.parameter_count
    vae_bytes = vae_count * _get_vae_itemsize(model, dtype)
    itemsize = _FLOAT32_BYTES if is_trainable else dtype.itemsize
    return vae_bytes + (cost.unet.parameter_count + cost.text_encoder.parameter_count) * itemsize


def estimate_memory(
    model: ModelInfo,
    cost: ModelCost,
    settings: Settings,
    view_count: int,
    device: torch.device,
    dtype: torch.dtype,
) -> MemoryUse:
    """Return the memory that `model` takes in a run.

    Args:
        model: The pipeline or the VAE.
        cost: `model.cost`, with the run's micro-batch size and gradient checkpointing.
        settings: The algorithm's settings.
        view_count: The largest number of views in one step.
        device: MPS has no fused attention backward, and stores the attention matrices.
        dtype: The precision of the computation.
    """
    counter = _ActivationCounter(cost, device, dtype.itemsize, _get_vae_itemsize(model, dtype))
    persistent_bytes = count_weight_bytes(model, dtype, settings.trains_fully)
    training = settings.training
    batch_size = min(view_count, cost.micro_batch_size)
    pass_bytes = [
        batch_size * counter.count_gradient_bytes(cost.list_objective_networks(name))
        for name in settings.frame_terms
    ]
    if settings.trains_surrogates:
        snapshot_bytes = cost.count_snapshot_bytes(training)
        persistent_bytes += snapshot_bytes  # the gradients are as large as the weights
        if not training.trains_all_weights:
            persistent_bytes += snapshot_bytes // 3
        if training.lora_rank and not cost.gradient_checkpointing:  # the merged weights
            persistent_bytes += cost.unet.lora_target_count * dtype.itemsize
        if device.type == "cpu" or not training.trains_all_weights:
            persistent_bytes += settings.snapshot_count * snapshot_bytes
        pass_bytes.append(counter.count_training_bytes(training))
        if training.class_image_count:
            pass_bytes.append(counter.count_decoding_bytes())
    return MemoryUse(persistent_bytes, max(pass_bytes, default=0))


def check_pool_memory(
    models: Sequence[ModelInfo], device: torch.device, settings: Settings
) -> str | None:
    """Return an error message if fully trained surrogates would exhaust the host's memory.

    Args:
        models: The pipelines of the run.
        device: Except on CUDA, the resident surrogate also takes the host's memory.
        settings: The algorithm's settings.
    """
    if not settings.trains_fully:
        return None
    snapshot_bytes = sum(model.cost.count_snapshot_bytes(settings.training) for model in models)
    look_ahead_count = settings.surrogates_per_round if settings.surrogates_per_round > 1 else 0
    working_count = 1 if device.type == "cuda" else 2
    required_bytes = snapshot_bytes * (settings.snapshot_count + look_ahead_count + working_count)
    free_bytes = get_free_host_memory()
    if required_bytes <= free_bytes:
        return None
    return (
        f"{settings.surrogates * len(models)} fully trained surrogates need "
        f"{required_bytes / 1e9:.0f} GB of main memory, and {free_bytes / 1e9:.0f} GB is free. Use "
        "`preset='standard'`, fewer with `settings.surrogates=N`, or "
        "`settings.training.lora_rank=4`."
    )


def _get_vae_itemsize(model: ModelInfo, dtype: torch.dtype) -> int:
    supports_float16 = LatentFormat.from_config(model.configs["vae"]).supports_float16
    return _FLOAT32_BYTES if dtype == torch.float16 and not supports_float16 else dtype.itemsize


class _ActivationCounter(NamedTuple):
    """Counts the bytes that a pass adds to the persistent ones."""

    cost: ModelCost
    device: torch.device
    itemsize: int
    vae_itemsize: int

    def count_gradient_bytes(self, networks: Sequence[NetworkCost]) -> int:
        """Return the bytes for one image's gradient through `networks`."""
        stored_bytes = sum(map(self._count_stored_bytes, networks))
        return stored_bytes + max(map(self._count_backward_bytes, networks))

    def count_training_bytes(self, training: TrainingConfig) -> int:
        unet = self.cost.unet
        row_bytes = self.count_gradient_bytes([unet])
        if not (training.textual_inversion or self.cost.gradient_checkpointing):
            row_bytes += unet.linear_input_count * self.itemsize // 2  # q, k and v share an input
        row_count = min(count_training_rows(training), self.cost.micro_batch_size)
        autocast_bytes = 0
        if training.trains_all_weights and self.itemsize < _FLOAT32_BYTES:
            autocast_bytes = self.cost.count_trainable_parameters(training) * self.itemsize
        return row_count * row_bytes + autocast_bytes

    def count_decoding_bytes(self) -> int:
        return _INFERENCE_COPY_COUNT * self.cost.decoder.max_element_count * self.vae_itemsize

    def _count_stored_bytes(self, network: NetworkCost) -> int:
        cost, itemsize = self.cost, self._get_itemsize(network)
        if cost.gradient_checkpointing:
            return network.block_input_count * itemsize
        stored_count = network.saved_element_count
        if cost.has_winograd_layers(network):
            stored_count -= network.winograd_input_count
            if not cost.unet.layer_count and cost.resolution >= 512:
                itemsize = 2  # a VAE that is loaded alone stores bfloat16
        stored_bytes = stored_count * itemsize
        if self.device.type == "mps":
            stored_bytes += network.attention_element_count * _FLOAT32_BYTES
        return stored_bytes

    def _count_backward_bytes(self, network: NetworkCost) -> int:
        element_count = _BACKWARD_COPY_COUNT * network.max_element_count
        if self.cost.gradient_checkpointing:
            element_count = _CHECKPOINT_COPY_COUNT * network.max_element_count
            element_count += network.max_block_element_count
        return element_count * self._get_itemsize(network)

    def _get_itemsize(self, network: NetworkCost) -> int:
        return self.itemsize if network is self.cost.unet else self.vae_itemsize
