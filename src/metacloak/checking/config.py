"""The keywords of `check`. Imports no torch."""

from typing import Self, TypedDict

from pydantic import SkipValidation, model_validator

from metacloak.config.base import CommandConfig
from metacloak.config.fields import ClassName, Device, PathString
from metacloak.config.subject_class import is_person
from metacloak.errors import InputError
from metacloak.files import StrPath
from metacloak.imaging.discovery import ImageSources


class CheckOptions(TypedDict, total=False):
    """The keyword signature of `check`, for type checkers. `CheckConfig` documents each."""

    reference: ImageSources | None
    written: ImageSources | None
    class_name: str
    device: str
    face_model: StrPath | None
    face_detector: StrPath | None
    vae: StrPath | None


class CheckConfig(CommandConfig):
    """The keywords of `check`."""

    reference: SkipValidation[ImageSources | None] = None
    """Other photos of the subject, to match faces against."""
    written: SkipValidation[ImageSources | None] = None
    """The files that protect wrote, if the protected photos are copies downloaded from a site.
    Default: where protect wrote them."""
    class_name: ClassName
    device: Device
    face_model: PathString = "sface"
    """The face recognizer: an ONNX file's path or hub id."""
    face_detector: PathString = "yunet"
    """A YuNet file's path or hub id."""
    vae: PathString = "sd-vae"
    """The autoencoder that reconstructs the photos."""

    @model_validator(mode="after")
    def _validate_face_options(self) -> Self:
        if is_person(self.class_name) and self.face_detector == "haar":
            raise InputError(
                "`face_detector` must be a YuNet model, got haar, which has no landmarks."
            )
        if self.reference is not None and not is_person(self.class_name):
            raise InputError(
                f"`reference` is used only for faces, and `class_name` is {self.class_name!r}."
            )
        return self
