"""The faces in a subject's photos, and which of them show the same person."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from metacloak.config.settings import Settings
from metacloak.faces.detection import load_face_detector
from metacloak.faces.face import Face
from metacloak.faces.recognition import MATCH_THRESHOLD, FaceRecognizer
from metacloak.imaging.reader import InputImage


class FaceAnalysis:
    """Detects faces and, for the identity objective, finds each one's owner. Keeps no pixels."""

    def __init__(
        self,
        images: Iterable[InputImage],
        settings: Settings,
        detector_name: str,
        recognizer: FaceRecognizer | None,
    ) -> None:
        """Analyze `images`, unless `settings` need no faces. Owners need a `recognizer`."""
        self.recognizer = recognizer
        self._detect_faces = load_face_detector(detector_name) if settings.detects_faces else None
        self._faces: dict[str, list[Face]] = {}
        self._embeddings: list[Tensor] = []
        self._owner_embeddings: dict[str, list[Tensor]] = {}
        for image in images:
            self.add_image(image)

    def add_image(self, image: InputImage) -> None:
        """Detect and embed the faces in `image`, unless it has been added before."""
        if not self._detect_faces or image.digest in self._faces:
            return
        pixels = image.load_pixels()
        self._faces[image.digest] = faces = self._detect_faces(pixels)
        if self.recognizer:
            self._embeddings += self.recognizer.embed_faces(pixels, faces)
            self._owner_embeddings.clear()

    def get_faces(self, image: InputImage) -> list[Face]:
        """Return the faces in `image`; none if the settings do not look for faces."""
        return self._faces.get(image.digest, [])

    def get_owner_embeddings(self, image: InputImage) -> list[Tensor]:
        """Return the mean embedding of the person behind each face in `image`."""
        if self._embeddings and not self._owner_embeddings:
            owners = iter(compute_owner_embeddings(torch.stack(self._embeddings)))
            for digest, faces in self._faces.items():
                self._owner_embeddings[digest] = [next(owners) for _ in faces]
        return self._owner_embeddings.get(image.digest, [])


def compute_owner_embeddings(embeddings: Tensor) -> Tensor:
    """Cluster the unit-length `embeddings` by person, and return each one's cluster mean."""
    if len(embeddings) == 1:
        return embeddings
    from scipy.cluster.hierarchy import fclusterdata  # slow to import, and rarely needed

    labels = fclusterdata(
        embeddings.numpy(), 1 - MATCH_THRESHOLD, "distance", metric="cosine", method="average"
    )
    indices = torch.from_numpy(labels).long()
    sums = embeddings.new_zeros(len(embeddings) + 1, embeddings.shape[1])
    return F.normalize(sums.index_add_(0, indices, embeddings)[indices])
