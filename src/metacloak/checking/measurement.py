"""The stage that takes every measurement of one pair."""

from collections.abc import Sequence

from PIL import Image

from metacloak.checking.matching import FaceMatcher
from metacloak.checking.pairing import ImagePair, read_opaque_pixels
from metacloak.checking.reconstruction import Reconstruction, reconstruct_square
from metacloak.checking.regions import choose_box, transform_face
from metacloak.checking.report import Figures
from metacloak.checking.results import FaceCheck, ImageCheck
from metacloak.checking.retention import check_cloak
from metacloak.checking.treatment import (
    ControlledImage,
    is_aligned,
    read_with_control,
    resize_image,
    simulate_upload,
)
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.evaluation.stage_cache import StageOutput
from metacloak.faces.face import Face
from metacloak.imaging.distortion import measure_distortion
from metacloak.progress import Operation, ProgressTracker
from metacloak.purifiers.pipeline import PurifierPipeline

DEFINITION_VERSION = 1
"""Part of the stage's key. Increment it when a measurement or a figure changes."""
DETAIL_SIDE, THUMBNAIL_SIDE = 448, 64
_THUMBNAIL_SCALE = 1.3
"""The side of the region in a face's thumbnail, relative to the face."""


def measure_pair(
    progress: ProgressTracker,
    *,
    pair: ImagePair,
    autoencoder: Autoencoder,
    matcher: FaceMatcher | None,
    purifiers: PurifierPipeline,
) -> Operation[StageOutput]:
    """Return the images of a `Figures`, and an `ImageCheck` as the metadata `result`.

    Args:
        progress: The stage's tracker.
        pair: The images to compare.
        autoencoder: Reconstructs the uploaded images.
        matcher: Detects and recognizes faces, or None if the subject has none.
        purifiers: Simulates the upload.
    """
    yield progress.report()
    original = read_opaque_pixels(pair.original)
    protected = read_with_control(pair.protected, original)
    uploaded = simulate_upload(protected, purifiers)
    resized_original = resize_image(original, protected.image.size)
    aligned = pair.is_unmodified or is_aligned(protected.image, resized_original)
    cloak, written = check_cloak(pair, original, protected, uploaded, aligned)
    distortion = measure_distortion(resized_original, protected.image) if aligned else None

    original_faces = matcher.detect_faces(original) if matcher else []
    original_faces.sort(key=lambda face: -face.side)
    faces = _scale_faces(original_faces, original, protected.image)
    uploaded_faces = _scale_faces(original_faces, original, uploaded.image)
    reconstruction = reconstruct_square(autoencoder, uploaded, uploaded_faces)
    face_checks = []
    if matcher:
        face_checks = _check_faces(
            matcher, original, original_faces, protected, uploaded, reconstruction
        )

    result = ImageCheck(
        clean=pair.original.name,
        protected=pair.protected.name,
        cloak=cloak,
        psnr=distortion.psnr if distortion else None,
        ssim=distortion.ssim if distortion else None,
        latent_shift=reconstruction.latent_shift if aligned else None,
        faces=face_checks,
        recognizer=matcher.get_independence(written) if matcher and faces else None,
    )
    figures = _crop_figures(resized_original, protected.image, reconstruction.images, faces)
    return StageOutput(figures.to_images(), {"result": result.model_dump()})


def _check_faces(
    matcher: FaceMatcher,
    original: Image.Image,
    original_faces: Sequence[Face],
    protected: ControlledImage,
    uploaded: ControlledImage,
    reconstruction: Reconstruction,
) -> list[FaceCheck]:
    targets = matcher.choose_targets(original, original_faces)
    faces = _scale_faces(original_faces, original, protected.image)
    uploaded_faces = _scale_faces(original_faces, original, uploaded.image)
    as_is = matcher.match_faces(protected, dict(enumerate(faces)), targets)
    after_upload = matcher.match_faces(uploaded, dict(enumerate(uploaded_faces)), targets)
    reconstructed = matcher.match_faces(reconstruction.images, reconstruction.faces, targets)
    return [
        FaceCheck(
            x=face.x,
            y=face.y,
            side=face.side,
            compared_with=targets[index].source,
            as_is=as_is[index],
            after_upload=after_upload[index],
            reconstruction=reconstructed.get(index),
        )
        for index, face in enumerate(faces)
    ]


def _scale_faces(faces: Sequence[Face], source: Image.Image, resized: Image.Image) -> list[Face]:
    return [transform_face(face, resized.width / source.width) for face in faces]


def _crop_figures(
    original: Image.Image,
    protected: Image.Image,
    reconstructions: ControlledImage,
    faces: Sequence[Face],
) -> Figures:
    detail_box = choose_box(original.size, DETAIL_SIDE, faces[:1])
    thumbnails = []
    for face in faces:
        box = choose_box(original.size, round(_THUMBNAIL_SCALE * face.side), [face])
        thumbnails.append(original.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), box=box))
    return Figures(
        details=(original.crop(detail_box), protected.crop(detail_box)),
        reconstructions=(reconstructions.control, reconstructions.image),
        faces=thumbnails,
    )
