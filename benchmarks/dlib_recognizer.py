"""Dlib's face recognizer, which no objective uses. Install dlib-bin and face-recognition-models."""

from importlib.util import find_spec
from pathlib import Path

import dlib
import numpy as np
from PIL import Image

from metacloak.faces.face import Face

MATCH_DISTANCE = 0.6
"""Dlib's threshold: two descriptors that are nearer than this show one person."""


class DlibRecognizer:
    """Computes descriptors of a face at a known position, so a failed detection is no success."""

    def __init__(self) -> None:
        models = Path(find_spec("face_recognition_models").origin).with_name("models")
        self._detector = dlib.get_frontal_face_detector()
        self._predictor = dlib.shape_predictor(str(models / "shape_predictor_5_face_landmarks.dat"))
        self._network = dlib.face_recognition_model_v1(
            str(models / "dlib_face_recognition_resnet_model_v1.dat")
        )

    def locate_face(self, clean: Image.Image, face: Face) -> dlib.rectangle:
        """Return the box that dlib finds for `face` in `clean`, or else that of `face`."""
        for box in self._detector(np.asarray(clean), 0):
            if box.contains(round(face.x), round(face.y)):
                return box
        half_side = face.side / 2
        corners = face.x - half_side, face.y - half_side, face.x + half_side, face.y + half_side
        return dlib.rectangle(*map(round, corners))

    def compute_descriptor(self, image: Image.Image, box: dlib.rectangle) -> np.ndarray:
        """Return the descriptor of the face in `box`. Landmarks are found in `image` itself."""
        pixels = np.asarray(image)
        return np.array(self._network.compute_face_descriptor(pixels, self._predictor(pixels, box)))
