"""A differentiable face recognizer, from an ONNX file with the contract of OpenCV's SFace."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from metacloak.cache import compute_digest
from metacloak.faces.alignment import FACE_SIZE, compute_alignment, crop_aligned
from metacloak.faces.face import Face
from metacloak.faces.model_files import NO_CONFIG, open_onnx_model
from metacloak.faces.onnx_network import OnnxNetwork

MATCH_THRESHOLD = 0.363
"""The cosine from which two embeddings are one person: OpenCV's value for SFace on LFW."""
_MAX_RELATIVE_ERROR = 0.01
_HINT = (
    "Set `face_model` to the path of face_recognition_sface_2021dec.onnx from the OpenCV Zoo, or "
    "of another ONNX file that maps one aligned 112 x 112 RGB face in 0..255 to a feature vector."
)


class FaceRecognizer:
    """Maps aligned faces to unit-length embeddings."""

    def __init__(self, name: str, device: torch.device) -> None:
        """Load `name` (`sface`, a path or a hub id) for `device`, and verify it against OpenCV."""
        self.name, self.device = name, device
        with open_onnx_model(name, "face model", _HINT) as content:
            self.fingerprint = compute_digest(content.tobytes())
            self._network = OnnxNetwork(content.tobytes(), device)
            if self._network.input_shape[1:] != [3, FACE_SIZE, FACE_SIZE]:
                raise ValueError(
                    f"expected an input of shape [1, 3, {FACE_SIZE}, {FACE_SIZE}], got "
                    f"{self._network.input_shape}"
                )
            self._verify_against(cv2.FaceRecognizerSF.create("onnx", content, NO_CONFIG))

    def embed_aligned(self, faces: Tensor) -> Tensor:
        """Return an embedding for each of the aligned NCHW `faces`, which are in 0..255."""
        return F.normalize(self._network(faces.to(self.device)).flatten(1))

    @torch.no_grad()
    def embed_faces(self, image: Image.Image, faces: Sequence[Face]) -> list[Tensor]:
        """Return an embedding on the CPU for each of the `faces` in `image`."""
        crops = (torch.from_numpy(crop_aligned(image, compute_alignment(face))) for face in faces)
        return [self.embed_aligned(crop.permute(2, 0, 1)[None])[0].cpu() for crop in crops]

    def _verify_against(self, reference: cv2.FaceRecognizerSF) -> None:
        """Raise `ValueError` unless a batch gives the embeddings that `reference` gives singly."""
        coarse = np.random.default_rng(0).integers(256, size=(2, 14, 14, 3), dtype=np.uint8)
        images = np.stack([cv2.resize(image, (FACE_SIZE, FACE_SIZE)) for image in coarse])
        features = [reference.feature(image[..., ::-1].copy()).flatten() for image in images]
        expected = F.normalize(torch.from_numpy(np.stack(features)))
        actual = self.embed_aligned(torch.from_numpy(images).permute(0, 3, 1, 2).float()).cpu()
        error = float((actual - expected).norm(dim=1).max())
        if not error < _MAX_RELATIVE_ERROR:
            raise ValueError(
                f"its differentiable output differs from cv2.FaceRecognizerSF's by {error:.3g}, "
                f"more than {_MAX_RELATIVE_ERROR}"
            )
