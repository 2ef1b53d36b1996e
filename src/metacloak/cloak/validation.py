"""Check the tensors that registered objectives and transforms return."""

from torch import Tensor

from metacloak.errors import InputError


def validate_plugin_output(
    plugin_name: str, output: object, image: Tensor, expected_shape: tuple[int, ...]
) -> Tensor:
    """Return `output` if it has `expected_shape` and is differentiable wherever `image` is.

    Otherwise raise `InputError`, with `plugin_name` in its message.
    """
    if not isinstance(output, Tensor) or output.shape != expected_shape:
        raise InputError(f"The {plugin_name} must return a tensor of shape {list(expected_shape)}.")
    if image.requires_grad and not output.requires_grad:
        raise InputError(f"The {plugin_name} returns a tensor that is detached from the image.")
    return output
