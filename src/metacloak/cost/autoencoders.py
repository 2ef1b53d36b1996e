"""Count the encoder and the decoder of each supported autoencoder class from its config."""

from dataclasses import replace

from metacloak.cost.networks import Config, NetworkCost
from metacloak.diffusion.latent_format import (
    AUTOENCODER_DEFAULTS,
    VIDEO_CLASSES,
    get_autoencoder_class,
)

_DC_DEFAULTS: Config = {
    "encoder_layers_per_block": (2, 2, 2, 3, 3, 3),
    "encoder_block_types": "ResBlock",
    "downsample_block_type": "pixel_unshuffle",
}


def count_autoencoder(config: Config, resolution: int) -> tuple[NetworkCost, NetworkCost]:
    """Return the counts of the encoder and the decoder, for a square image of `resolution` px.

    Only the VAE of a pipeline with a UNet ever decodes during protection. For the classes that no
    such pipeline has, the decoder is taken to be as large as the encoder.
    """
    class_name = get_autoencoder_class(config)
    config, area = {**AUTOENCODER_DEFAULTS[class_name], **config}, resolution**2
    if class_name in VIDEO_CLASSES:
        encoder = _count_video_encoder(config, area)
    elif class_name == "AutoencoderDC":
        encoder = _count_deep_compression_encoder({**_DC_DEFAULTS, **config}, area)
    elif class_name == "AutoencoderTiny":
        encoder = _count_tiny_encoder(config, area)
    else:
        default_layer_count = 2 if class_name == "AutoencoderKLFlux2" else 1
        config = {"layers_per_block": default_layer_count, **config}
        return _count_kl_encoder(config, area), _count_kl_decoder(config, area)
    return encoder, replace(encoder)


def _count_kl_encoder(config: Config, area: int) -> NetworkCost:
    cost, widths = NetworkCost(), config["block_out_channels"]
    channels = widths[0]
    cost.add_convolution(config.get("in_channels", 3), channels, area)
    for level, width in enumerate(widths, 1):
        for _ in range(config["layers_per_block"]):
            cost.add_resnet(channels, width, area)
            channels = width
        if level < len(widths):
            area //= 4
            cost.add_convolution(channels, channels, area, stride=2)
    _add_middle_block(cost, config, area)
    moment_channels = 2 * config["latent_channels"]
    cost.add_output_layers(channels, moment_channels, area)
    if config.get("use_quant_conv", True):
        cost.add_convolution(moment_channels, moment_channels, area, kernel_size=1)
    return cost


def _count_kl_decoder(config: Config, image_area: int) -> NetworkCost:
    cost, widths = NetworkCost(), config["block_out_channels"][::-1]
    channels, area = widths[0], image_area // 4 ** (len(widths) - 1)
    latent_channels = config["latent_channels"]
    if config.get("use_post_quant_conv", True):
        cost.add_convolution(latent_channels, latent_channels, area, kernel_size=1)
    cost.add_convolution(latent_channels, channels, area)
    _add_middle_block(cost, config, area)
    for level, width in enumerate(widths, 1):
        for _ in range(config["layers_per_block"] + 1):
            cost.add_resnet(channels, width, area)
            channels = width
        if level < len(widths):
            area *= 4
            cost.add_convolution(channels, channels, area)
    cost.add_output_layers(channels, 3, area)
    return cost


def _add_middle_block(cost: NetworkCost, config: Config, area: int) -> None:
    width = config["block_out_channels"][-1]
    cost.add_resnet(width, width, area)
    if config.get("mid_block_add_attention", True):
        cost.add_attention(width, area, 1, has_bias=True)
    cost.add_resnet(width, width, area)


def _count_video_encoder(config: Config, area: int) -> NetworkCost:
    """For one frame, Wan's encoder runs with the layers of `AutoencoderKL`'s."""
    patch_area = (config.get("patch_size") or 1) ** 2
    layout = {
        "block_out_channels": [config.get("base_dim", 96) * n for n in config["dim_mult"]],
        "layers_per_block": config.get("num_res_blocks", 2),
        "latent_channels": config["z_dim"],
        "in_channels": 3 * patch_area,
    }
    return _count_kl_encoder(layout, area // patch_area)


def _count_tiny_encoder(config: Config, area: int) -> NetworkCost:
    cost, widths = NetworkCost(), config["encoder_block_out_channels"]
    block_counts = config.get("num_encoder_blocks", (1, 3, 3, 3))
    for level, (width, block_count) in enumerate(zip(widths, block_counts, strict=True)):
        if level == 0:
            cost.add_convolution(3, width, area)
        else:
            area //= 4
            cost.add_convolution(width, width, area, stride=2)
        for _ in range(3 * block_count):
            cost.add_convolution(width, width, area)
            cost.add_activation(0)  # ReLU stores its output, which the next layer stores too
    cost.add_convolution(widths[-1], config["latent_channels"], area)
    return cost


def _count_deep_compression_encoder(config: Config, area: int) -> NetworkCost:
    """Count `AutoencoderDC`'s encoder, without its depthwise convolutions and linear attention."""
    cost, widths = NetworkCost(), config["encoder_block_out_channels"]
    block_types = config["encoder_block_types"]
    if isinstance(block_types, str):
        block_types = [block_types] * len(widths)
    channels = 3
    levels = zip(widths, config["encoder_layers_per_block"], block_types, strict=True)
    for level, (width, layer_count, block_type) in enumerate(levels):
        if level > 0:  # pixel_unshuffle has a quarter of the outputs, at four times the area
            area //= 4
            cost.add_convolution(channels, width, area, stride=2)
        elif layer_count:
            cost.add_convolution(channels, width, area)
        channels = width if level or layer_count else channels
        for _ in range(layer_count):
            if block_type == "ResBlock":
                cost.add_resnet(width, width, area)
                continue
            for input_factor, output_factor in (1, 3), (2, 1), (1, 8), (4, 1):
                cost.add_convolution(input_factor * width, output_factor * width, area, 1)
                cost.add_activation(output_factor * width * area)
    cost.add_convolution(channels, config["latent_channels"], area)
    return cost
