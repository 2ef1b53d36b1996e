"""State the measurements of a check in plain sentences."""

from collections.abc import Sequence
from typing import NamedTuple

from metacloak.checking.results import FaceMatch, ImageCheck

MIN_SURVIVING_FRACTION = 0.5
"""The headline says that a cloak survives an upload if at least this fraction of it is left."""
NO_VERDICT = (
    "This check cannot say whether a model trained on these photos would learn the subject, "
    "because it trains none, and a cloak can spoil training even when the subject is still "
    "recognized here."
)
_RUN_AUDIT = "To find out whether a model could still learn from the photos, run an audit."


class Conclusion(NamedTuple):
    """The sentence that opens a report, and what the user should do."""

    headline: str
    next_step: str


def choose_conclusion(images: Sequence[ImageCheck]) -> Conclusion:
    """Return the conclusion for the worst finding among `images`."""
    cloaks = [image.cloak for image in images]
    absent_count = sum(cloak.status == "absent" for cloak in cloaks)
    if absent_count:
        return Conclusion(
            f"No cloak was found in {_name_subset(absent_count, images)}.",
            "Do not post a photo without its cloak. Protect the original, and post the file that "
            "is written. If a site removed the cloak, take the photo down there.",
        )
    fractions = [cloak.remaining_after_upload for cloak in cloaks]
    weak_count = sum(value < MIN_SURVIVING_FRACTION for value in fractions if value is not None)
    if weak_count:
        return Conclusion(
            f"An upload leaves less than half of the cloak in {_name_subset(weak_count, images)}.",
            "Protect the originals again with a stronger cloak, such as a larger `radius`, and "
            "repeat this check before you post.",
        )
    if None in fractions:
        return Conclusion(
            f"The cloak could not be measured in {_name_subset(fractions.count(None), images)}.",
            "Do not rely on a cloak that was not measured. Check the file that was written when "
            "you protected the photo, or an uncropped copy of it.",
        )
    return _conclude_on_faces(images)


def summarize_images(images: Sequence[ImageCheck], has_recognizer: bool) -> list[str]:
    """Return sentences on the cloaks of `images`, on faces if `has_recognizer`, and on training."""
    face_sentences = _describe_faces(images) if has_recognizer else []
    return [*_describe_cloaks(images), *face_sentences, NO_VERDICT]


def _conclude_on_faces(images: Sequence[ImageCheck]) -> Conclusion:
    """Return the conclusion for `images` whose cloaks all survive an upload."""
    survives, post = "Most of the cloak survives an upload", "Post only the protected files"
    faces = [face for image in images for face in image.faces]
    identified_count = sum(face.is_identified for face in faces)
    if identified_count:
        subset = "the face" if len(faces) == 1 else f"{identified_count} of the {len(faces)} faces"
        return Conclusion(
            f"{survives}, but a face recognizer still identifies {subset}.",
            f"{post}, and do not rely on them against face recognition. {_RUN_AUDIT}",
        )
    next_step = f"{post}, never the originals. {_RUN_AUDIT}"
    if not any(face.as_is.original_matches for face in faces):
        return Conclusion(f"{survives}.", next_step)
    if all(image.recognizer == "independent" for image in images if image.faces):
        return Conclusion(
            f"{survives}, and the face recognizer that was tested identifies nobody.", next_step
        )
    return Conclusion(
        f"{survives}, and it misleads one face recognizer.",
        f"{post}. The cloak may have been made against this recognizer, so others may still "
        f"identify the person. {_RUN_AUDIT}",
    )


def _describe_cloaks(images: Sequence[ImageCheck]) -> list[str]:
    sentences = []
    for image in images:
        if image.cloak.status == "absent":
            sentences.append(f"No cloak was found in {image.protected}. {image.cloak.reason}")
        elif image.cloak.status == "unknown":
            sentences.append(
                f"The cloak in {image.protected} cannot be measured. {image.cloak.reason}"
            )
    cloaks = [image.cloak for image in images if image.cloak.remaining]
    intact_count = sum(cloak.status == "intact" for cloak in cloaks)
    if intact_count:
        sentences.append(f"The whole cloak is in {_name_subset(intact_count, images)}.")
    in_copies = [cloak.remaining or 0 for cloak in cloaks if cloak.status == "detected"]
    if in_copies:
        sentences.append(
            f"About {_format_range(in_copies)} of the cloak is left in "
            f"{_name_subset(len(in_copies), images)}, compared with what protect wrote."
        )
    in_uploads = [
        cloak.remaining_after_upload for cloak in cloaks if cloak.remaining_after_upload is not None
    ]
    if in_uploads:
        sentences.append(
            f"After a simulated upload to a social site, about {_format_range(in_uploads)} of the "
            "cloak is left."
        )
    return sentences


def _describe_faces(images: Sequence[ImageCheck]) -> list[str]:
    faces = [face for image in images for face in image.faces]
    if not faces:
        return ["No face was found, so face recognition was not tested."]
    matches_by_treatment: dict[str, list[FaceMatch]] = {
        "as given": [face.as_is for face in faces],
        "after the upload": [face.after_upload for face in faces],
        "in an image generator's view of the upload": [
            face.reconstruction for face in faces if face.reconstruction
        ],
    }
    counts = [
        f"{sum(match.matches for match in matches)} of {len(matches)} {treatment}"
        for treatment, matches in matches_by_treatment.items()
    ]
    sentences = [f"Faces that a face recognizer still identifies: {', '.join(counts)}."]
    all_matches = (match for matches in matches_by_treatment.values() for match in matches)
    if any(not match.matches and not match.original_matches for match in all_matches):
        sentences.append(
            "It misses some faces in the equally treated original too, so those misses are not "
            "due to the cloak."
        )
    independence = {image.recognizer for image in images if image.cloak.status != "absent"}
    if "made the cloak" in independence:
        sentences.append(
            "This recognizer was used to make the cloak, so it is not an independent test: others "
            "may still identify a face that it misses."
        )
    elif "unknown" in independence:
        sentences.append(
            "This recognizer may have been used to make the cloak, so it may not be an "
            "independent test."
        )
    return sentences


def _name_subset(count: int, images: Sequence[ImageCheck]) -> str:
    return "the photo" if len(images) == 1 else f"{count} of the {len(images)} photos"


def _format_range(fractions: Sequence[float]) -> str:
    low, high = f"{min(fractions):.0%}", f"{max(fractions):.0%}"
    return low if low == high else f"{low} to {high}"
