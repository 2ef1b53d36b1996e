"""Field types that several commands share."""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

DEFAULT_CLASS_NAME = "person"
Names = str | Iterable[str]
"""What a `NameList` field accepts: several names, in a list or separated by commas."""


def _convert_path(value: object) -> object:
    if hasattr(value, "save_pretrained"):
        raise ValueError(
            "expected an alias, a hub id, a directory or a .safetensors file, got a loaded "
            f"{type(value).__name__}. Call its save_pretrained(directory), and pass that directory"
        )
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _wrap_single_value(value: object) -> object:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return value if is_collection else [value]


def _split_names(names: Any) -> list[str]:
    text = names if isinstance(names, str) else ",".join(map(str, names))
    return [name.strip().lower() for name in text.split(",") if name.strip()]


def _normalize_class_name(text: str) -> str:
    class_name = " ".join(text.split())
    if not class_name:
        raise ValueError("the class name is empty; use a noun such as person or dog")
    return class_name


type OneOrMany[T] = Annotated[tuple[T, ...], BeforeValidator(_wrap_single_value)]
PathString = Annotated[str, BeforeValidator(_convert_path)]
PathStrings = Annotated[tuple[PathString, ...], BeforeValidator(_wrap_single_value)]
NameList = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
ClassName = Annotated[
    str,
    AfterValidator(_normalize_class_name),
    Field(default=DEFAULT_CLASS_NAME, description="What the subject is, such as person or dog."),
]
Device = Annotated[str, Field(default="auto", description="auto, cpu, mps, cuda or cuda:N.")]
Precision = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    Field(default="auto", description="The diffusion model's data type."),
]
Upscaler = Annotated[
    PathString | None,
    Field(
        default=None,
        description="The upscaler of sr, tvm and noisy-upscale: a hub id, a directory or lanczos.",
    ),
]
