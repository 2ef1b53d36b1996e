"""Test whether a recognizer matches faces with reference images or with the original."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from metacloak.checking.pairing import WrittenFile, read_opaque_pixels
from metacloak.checking.results import FaceMatch, Independence
from metacloak.checking.treatment import ControlledImage
from metacloak.errors import InputError
from metacloak.faces.detection import load_face_detector
from metacloak.faces.face import Face, remove_overlapping_faces
from metacloak.faces.recognition import MATCH_THRESHOLD, FaceRecognizer
from metacloak.imaging.reader import InputImage
from metacloak.protection.inputs import get_model_signature


class MatchTarget(NamedTuple):
    """The embedding with which one face is compared."""

    embedding: Tensor
    source: Literal["references", "original"]


class FaceMatcher:
    """A detector, a recognizer and the embeddings of every face in the references."""

    def __init__(
        self,
        model_name: str,
        detector_name: str,
        references: Sequence[InputImage],
        device: torch.device,
    ) -> None:
        """Load the models, and embed the references.

        Args:
            model_name: The recognizer, as for `FaceRecognizer`.
            detector_name: The detector, as for `load_face_detector`.
            references: Other images of the subjects. May be empty.
            device: The recognizer's device.
        """
        self.detect_faces = load_face_detector(detector_name)
        self._recognizer = FaceRecognizer(model_name, device)
        self._reference_embeddings: list[Tensor] = []
        for pixels in map(read_opaque_pixels, references):
            self._reference_embeddings += self._recognizer.embed_faces(
                pixels, self.detect_faces(pixels)
            )
        if references and not self._reference_embeddings:
            raise InputError(
                "No face was found in the reference photos.",
                hint="Give other photos as `reference`, or none.",
            )
        self.cache_key_fields = [
            self._recognizer.fingerprint,
            get_model_signature(detector_name),
            [image.digest for image in references],
        ]

    def choose_targets(self, original: Image.Image, faces: Sequence[Face]) -> list[MatchTarget]:
        """Return for each of the `faces` in `original` its matching references' mean, or itself."""
        targets = []
        for embedding in self._recognizer.embed_faces(original, faces):
            matches = [
                other
                for other in self._reference_embeddings
                if other @ embedding >= MATCH_THRESHOLD
            ]
            if matches:
                mean = F.normalize(torch.stack(matches).mean(0), dim=0)
                targets.append(MatchTarget(mean, "references"))
            else:
                targets.append(MatchTarget(embedding, "original"))
        return targets

    def match_faces(
        self, images: ControlledImage, faces: Mapping[int, Face], targets: Sequence[MatchTarget]
    ) -> dict[int, FaceMatch]:
        """Compare each of `faces` in both `images` with the one of `targets` at its index."""
        detections = [self.detect_faces(image) if faces else [] for image in images]

        def match_face(face: Face, target: MatchTarget) -> FaceMatch:
            cosine, original_cosine = (
                float(self._embed_face(image, face, detected) @ target.embedding)
                for image, detected in zip(images, detections, strict=True)
            )
            return FaceMatch(
                cosine=cosine,
                matches=cosine >= MATCH_THRESHOLD,
                original_cosine=original_cosine,
                original_matches=original_cosine >= MATCH_THRESHOLD,
            )

        return {index: match_face(face, targets[index]) for index, face in faces.items()}

    def get_independence(self, written: WrittenFile | None) -> Independence:
        """Return whether this recognizer made the cloak of `written`."""
        if written is None or written.recognizer is None:
            return "unknown"
        is_same = written.recognizer == self._recognizer.fingerprint
        return "made the cloak" if is_same else "independent"

    def _embed_face(self, image: Image.Image, expected: Face, detected: Sequence[Face]) -> Tensor:
        """Align by the detection at `expected`, as an attacker would, or else by `expected`."""
        for face in detected:
            if len(remove_overlapping_faces([face, expected])) == 1:
                return self._recognizer.embed_faces(image, [face])[0]
        return self._recognizer.embed_faces(image, [expected])[0]
