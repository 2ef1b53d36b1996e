import pytest

from metacloak.checking.results import CloakCheck, FaceCheck, FaceMatch, ImageCheck
from metacloak.checking.summary import choose_conclusion


def make_face(matches_after_upload, original_matches=True):
    as_is, after_upload = (
        FaceMatch(cosine=0, matches=matches, original_cosine=0, original_matches=original_matches)
        for matches in (False, matches_after_upload)
    )
    return FaceCheck(
        **dict.fromkeys(["x", "y", "side"], 1),
        compared_with="original",
        as_is=as_is,
        after_upload=after_upload,
        reconstruction=None,
    )


def make_result(status="intact", fraction=0.8, faces=(), recognizer="independent"):
    return ImageCheck(
        clean="a.png",
        protected="b.png",
        cloak=CloakCheck(status=status, remaining_after_upload=fraction),
        **dict.fromkeys(["psnr", "ssim", "latent_shift"]),
        faces=list(faces),
        recognizer=recognizer,
    )


FINDINGS_FROM_WORST = [
    (make_result("absent", None), "No cloak was found in 1 of"),
    (make_result("detected", 0.49), "less than half of the cloak in 1 of"),
    (make_result("unknown", None), "could not be measured in 1 of"),
    (make_result(faces=[make_face(True)]), "still identifies 1 of the 4 faces"),
    (make_result(faces=[make_face(False)], recognizer="made the cloak"), "misleads one"),
    (make_result(faces=[make_face(False)]), "identifies nobody"),
    (make_result(faces=[make_face(False, original_matches=False)]), "survives an upload."),
    (make_result(fraction=0.5), "survives an upload."),
]


@pytest.mark.parametrize("index", range(len(FINDINGS_FROM_WORST)))
def test_conclusion_states_worst_finding(index):
    results = [result for result, _ in reversed(FINDINGS_FROM_WORST[index:])]
    headline, next_step = choose_conclusion(results)
    assert FINDINGS_FROM_WORST[index][1] in headline
    assert next_step.startswith("Post") == (index >= 3)
