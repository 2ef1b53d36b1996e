import cv2
import pytest
from PIL import Image, ImageOps
from skimage.data import astronaut

from metacloak import ModelError
from metacloak.faces import haar
from metacloak.faces.haar import find_faces

HEAD = Image.fromarray(astronaut()).crop((125, 20, 325, 220))
"""A public-domain portrait by NASA, with the face in the middle."""


@pytest.mark.parametrize("scale", [1, 5])
def test_find_faces_reports_each_face_of_a_group_once(make_image, scale):
    image = make_image(800, 450)
    heads = {(20, 30): HEAD, (300, 240): ImageOps.mirror(HEAD), (580, 60): HEAD.rotate(30)}
    for corner, head in heads.items():
        image.paste(head, corner)
    faces = sorted(find_faces(image.resize((800 * scale, 450 * scale))))
    assert len(faces) == 3
    for face, (left, top) in zip(faces, heads, strict=True):
        expected = pytest.approx((left + 100, top + 100, 100), abs=25)
        assert tuple(number / scale for number in face[:3]) == expected


def test_find_faces_detects_a_face_in_an_enlarged_thumbnail():
    (face,) = find_faces(HEAD.resize((64, 64)))
    assert face[:3] == pytest.approx((32, 32, 32), abs=8)


def test_find_faces_returns_nothing_without_a_face(make_image):
    assert find_faces(make_image(800, 450)) == []


def test_find_faces_names_the_package_with_the_cascades(make_image, monkeypatch):
    monkeypatch.delattr(cv2, "CascadeClassifier")
    haar._load_cascade.cache_clear()
    with pytest.raises(ModelError, match="opencv-contrib-python-headless"):
        find_faces(make_image())
