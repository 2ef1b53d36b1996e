"""The options that the page's form controls."""

from typing import Literal, get_args

from pydantic import Field

from metacloak.config.base import FrozenModel
from metacloak.config.fields import DEFAULT_CLASS_NAME

PresetName = Literal["instant", "laptop", "quick", "standard", "strong"]
PRESET_NAMES: tuple[str, ...] = get_args(PresetName)


class SessionOptions(FrozenModel):
    """The keywords of `protect` that the page sets."""

    preset: PresetName = "standard"
    visibility: Literal["low", "medium", "high"] = "medium"
    format: Literal["png", "jpeg", "webp"] = "png"
    max_size: int | None = None
    class_name: str = Field(default=DEFAULT_CLASS_NAME, max_length=100)
