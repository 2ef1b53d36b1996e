"""Count the FLOPs, weights and activations of each network from its config.

The functions follow the layer order of diffusers' and transformers' classes, and use their
defaults for absent keys. Tests hold the results to the real classes and to torch's FLOP counter.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]

_MIN_WINOGRAD_CHANNEL_COUNT, _MIN_WINOGRAD_AREA = 128, 32**2
_UNET_DEFAULTS: Config = {
    "down_block_types": ("CrossAttnDownBlock2D",) * 3 + ("DownBlock2D",),
    "up_block_types": ("UpBlock2D",) + ("CrossAttnUpBlock2D",) * 3,
    "mid_block_type": "UNetMidBlock2DCrossAttn",
    "block_out_channels": (320, 640, 1280, 1280),
    "layers_per_block": 2,
    "transformer_layers_per_block": 1,
    "attention_head_dim": 8,
    "cross_attention_dim": 1280,
}
_TEXT_DEFAULTS: Config = {
    "vocab_size": 49408,
    "max_position_embeddings": 77,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "projection_dim": 512,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
}
_BLOCK_TYPE = re.compile(r"(\w*Attn|Resnet)?(Down|Up)(sample)?Block2D")


@dataclass
class NetworkCost:
    """The totals over a network's layers, for one input. FLOPs are those of a forward pass."""

    parameter_count: int = 0
    layer_count: int = 0
    weight_flops: int = 0
    """Of the convolutions and linear layers that depend on the input."""
    winograd_flops: int = 0
    """The part of `weight_flops` to which `WinogradConv2d` applies."""
    context_flops: int = 0
    """Of the linear layers that depend only on the prompt or the timestep."""
    attention_flops: int = 0
    attention_element_count: int = 0
    """Of all attention matrices, which only unfused attention stores."""
    saved_element_count: int = 0
    """Of the activations that are stored for the gradient with respect to the input."""
    winograd_input_count: int = 0
    """The part of `saved_element_count` that `WinogradConv2d` does not store."""
    linear_input_count: int = 0
    """Of the activations that are stored only for the gradients of weights."""
    block_input_count: int = 0
    """Of the activations that gradient checkpointing keeps."""
    max_block_element_count: int = 0
    """Of the activations that gradient checkpointing recomputes at a time."""
    max_element_count: int = 0
    """Of the largest activation."""
    lora_layer_count: int = 0
    lora_target_count: int = 0
    """The weights of the attention projections, which a LoRA adapts."""
    lora_parameter_count: int = 0
    """For rank 1, as is `lora_flops`."""
    lora_flops: int = 0

    def add_convolution(
        self, in_channels: int, out_channels: int, area: int, kernel_size: int = 3, stride: int = 1
    ) -> None:
        """Add a convolution whose output has `area` positions."""
        weight_count = in_channels * out_channels * kernel_size**2
        input_count = in_channels * area * stride**2
        self._add_layer(weight_count + out_channels, input_count, out_channels * area)
        self.weight_flops += 2 * weight_count * area
        is_wide = min(in_channels, out_channels) >= _MIN_WINOGRAD_CHANNEL_COUNT
        if is_wide and area >= _MIN_WINOGRAD_AREA and (kernel_size, stride) == (3, 1):
            self.winograd_flops += 2 * weight_count * area
            self.winograd_input_count += input_count

    def add_linear(
        self,
        in_features: int,
        out_features: int,
        token_count: int,
        *,
        has_bias: bool = True,
        is_context: bool = False,
    ) -> None:
        """Add a linear layer. `is_context` is whether its input is the prompt or the timestep."""
        bias_count = out_features if has_bias else 0
        self._add_layer(in_features * out_features + bias_count, 0, out_features * token_count)
        self.linear_input_count += in_features * token_count
        if is_context:
            self.context_flops += 2 * in_features * out_features * token_count
        else:
            self.weight_flops += 2 * in_features * out_features * token_count

    def add_normalization(self, channels: int, area: int) -> None:
        """Add a group or layer normalization."""
        self._add_layer(2 * channels, channels * area, channels * area)

    def add_activation(self, element_count: int) -> None:
        """Add an elementwise function that stores its input."""
        self._add_layer(0, element_count, element_count)

    def add_attention(
        self,
        width: int,
        token_count: int,
        head_count: int,
        *,
        context: tuple[int, int] | None = None,
        has_bias: bool = False,
    ) -> None:
        """Add a normalization and attention. `context` is the prompt's width and token count."""
        key_width, key_count = context or (width, token_count)
        self.add_normalization(width, token_count)
        self.add_linear(width, width, token_count, has_bias=has_bias)
        for _ in "key", "value":
            self.add_linear(
                key_width, width, key_count, has_bias=has_bias, is_context=context is not None
            )
        self._add_layer(0, 2 * width * (token_count + key_count), width * token_count)
        self.add_linear(width, width, token_count)
        self.attention_flops += 4 * token_count * key_count * width
        self.attention_element_count += head_count * token_count * key_count
        self.lora_layer_count += 4
        self.lora_target_count += 2 * width * (width + key_width)
        self.lora_parameter_count += 4 * width + 2 * (key_width + width)
        self.lora_flops += 8 * width * token_count + 4 * (key_width + width) * key_count

    def add_resnet(
        self, in_channels: int, out_channels: int, area: int, time_width: int = 0
    ) -> None:
        """Add a `ResnetBlock2D`, with a timestep embedding of `time_width` if that is not 0."""
        start_count = self.saved_element_count
        for channels in in_channels, out_channels:
            self.add_normalization(channels, area)
            self.add_activation(channels * area)
            self.add_convolution(channels, out_channels, area)
        if time_width:
            self.add_linear(time_width, out_channels, 1, is_context=True)
        if in_channels != out_channels:
            self.add_convolution(in_channels, out_channels, area, kernel_size=1)
            self.saved_element_count -= in_channels * area  # the normalization stores it already
        self.end_block(start_count, in_channels * area)

    def add_output_layers(self, in_channels: int, out_channels: int, area: int) -> None:
        """Add the normalization, the activation and the convolution that end a network."""
        self.add_normalization(in_channels, area)
        self.add_activation(in_channels * area)
        self.add_convolution(in_channels, out_channels, area)

    def end_block(self, start_count: int, input_count: int) -> None:
        """End a checkpointed block that began when `saved_element_count` was `start_count`."""
        block_count = self.saved_element_count - start_count
        self.max_block_element_count = max(self.max_block_element_count, block_count)
        self.block_input_count += input_count

    def _add_layer(self, parameter_count: int, saved_count: int, output_count: int) -> None:
        self.layer_count += 1
        self.parameter_count += parameter_count
        self.saved_element_count += saved_count
        self.max_element_count = max(self.max_element_count, output_count)


def count_unet(config: Config, prompt_length: int) -> NetworkCost:
    """Count the `UNet2DConditionModel` with `config`, for a prompt of `prompt_length` tokens.

    Raises:
        ValueError: If diffusers would reject the config's block types or list lengths.
    """
    config, cost = {**_UNET_DEFAULTS, **config}, NetworkCost()
    widths = config["block_out_channels"]
    level_count, area = len(widths), config["sample_size"] ** 2
    time_width = config.get("time_embedding_dim") or 4 * widths[0]

    def get_level_values(key: str) -> list[Any]:
        return _expand_to_list(config[key], level_count, key)

    layer_counts = get_level_values("layers_per_block")
    depths = get_level_values("transformer_layers_per_block")
    up_depths = config.get("reverse_transformer_layers_per_block") or depths[::-1]
    head_counts = get_level_values("attention_head_dim")
    context_widths = get_level_values("cross_attention_dim")

    def add_attention_block(block_type: str, level: int, depth: int) -> None:
        if "CrossAttn" in block_type:
            context = context_widths[level], prompt_length
            _add_transformer(cost, widths[level], area, head_counts[level], depth, context)
        elif "Attn" in block_type:
            cost.add_attention(widths[level], area, head_counts[level], has_bias=True)

    for block_type in *get_level_values("down_block_types"), *get_level_values("up_block_types"):
        if not _BLOCK_TYPE.fullmatch(block_type):
            raise ValueError(f"its UNet has the unknown block type {block_type!r}")
    group_count = config.get("norm_num_groups", 32)
    if group_count and any(width % group_count for width in widths):
        raise ValueError(f"its UNet's widths {widths} are not multiples of {group_count} groups")
    for input_width in filter(
        None, [widths[0], config.get("projection_class_embeddings_input_dim")]
    ):
        cost.add_linear(input_width, time_width, 1, is_context=True)
        cost.add_linear(time_width, time_width, 1, is_context=True)

    channels = widths[0]
    cost.add_convolution(config["in_channels"], channels, area)
    skip_channels = [channels]
    for level, block_type in enumerate(config["down_block_types"]):
        for depth in _expand_to_list(depths[level], layer_counts[level], "transformer layers"):
            cost.add_resnet(channels, widths[level], area, time_width)
            channels = widths[level]
            add_attention_block(block_type, level, depth)
            skip_channels.append(channels)
        if level < level_count - 1:
            area //= 4
            cost.add_convolution(channels, channels, area, stride=2)
            skip_channels.append(channels)

    if config["mid_block_type"]:
        cost.add_resnet(channels, channels, area, time_width)
    if "CrossAttn" in (config["mid_block_type"] or ""):
        middle_depth = depths[-1] if isinstance(depths[-1], int) else depths[-1][0]
        add_attention_block(config["mid_block_type"], -1, middle_depth)
        cost.add_resnet(channels, channels, area, time_width)

    for index, block_type in enumerate(config["up_block_types"]):
        level = level_count - 1 - index
        for depth in _expand_to_list(
            up_depths[index], layer_counts[level] + 1, "transformer layers"
        ):
            cost.add_resnet(channels + skip_channels.pop(), widths[level], area, time_width)
            channels = widths[level]
            add_attention_block(block_type, level, depth)
        if level > 0:
            area *= 4
            cost.add_convolution(channels, channels, area)
    cost.add_output_layers(channels, config["out_channels"], area)
    return cost


def count_text_encoders(configs: list[Config]) -> NetworkCost:
    """Count the CLIP text encoders with `configs`, for one prompt. A second has a projection."""
    cost = NetworkCost()
    for index, partial_config in enumerate(configs):
        config = {**_TEXT_DEFAULTS, **partial_config}
        width, token_count = config["hidden_size"], config["max_position_embeddings"]
        cost.parameter_count += (config["vocab_size"] + token_count) * width
        for _ in range(config["num_hidden_layers"]):
            cost.add_attention(width, token_count, config["num_attention_heads"], has_bias=True)
            cost.add_normalization(width, token_count)
            cost.add_linear(width, config["intermediate_size"], token_count)
            cost.add_activation(config["intermediate_size"] * token_count)
            cost.add_linear(config["intermediate_size"], width, token_count)
        cost.add_normalization(width, token_count)
        if index > 0:
            cost.add_linear(width, config["projection_dim"], 1, has_bias=False)
    return cost


def get_prompt_length(config: Config) -> int:
    """Return the token count of every prompt, from the text encoder's `config`."""
    return int({**_TEXT_DEFAULTS, **config}["max_position_embeddings"])


def _expand_to_list(value: Any, length: int, name: str) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * length
    if len(values) != length:
        raise ValueError(f"its UNet's config needs {length} values for {name}, got {len(values)}")
    return values


def _add_transformer(
    cost: NetworkCost, width: int, area: int, head_count: int, depth: int, context: tuple[int, int]
) -> None:
    cost.add_normalization(width, area)
    cost.add_convolution(width, width, area, kernel_size=1)
    for _ in range(depth):
        start_count = cost.saved_element_count
        cost.add_attention(width, area, head_count)
        cost.add_attention(width, area, head_count, context=context)
        cost.add_normalization(width, area)
        cost.add_linear(width, 8 * width, area)
        cost.add_activation(8 * width * area)  # GEGLU stores both halves, and the GELU of one
        cost.add_activation(4 * width * area)
        cost.add_linear(4 * width, width, area)
        cost.end_block(start_count, width * area)
    cost.add_convolution(width, width, area, kernel_size=1)
