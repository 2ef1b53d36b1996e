import numpy as np
import pytest
from scipy import stats

from metacloak.auditing.verdict import (
    combine_verdicts,
    compute_confidence_interval,
    compute_verdict,
)

SEED_COUNT, IMAGE_COUNT = 3, 32
OUTCOME_MEANS = {
    "lost": (0.9, 0),
    "reduced": (0.9, 0.5),
    "partly lost": (0.9, 0.2),
    "kept": (0.9, 0.9),
    "not learned": (0, 0),
    "uneven": (0.9, [[0.9], [0.9], [-0.5]]),
}


def sample_scores(mean, rng, image_deviation=0.1, seed_deviation=0.02):
    seed_means = rng.normal(mean, seed_deviation, (SEED_COUNT, 1))
    return rng.normal(seed_means, image_deviation, (SEED_COUNT, IMAGE_COUNT))


def make_finding(clean_mean, protected_mean, quality_loss=0.0):
    rng, means = np.random.default_rng(0), (0, clean_mean, protected_mean, quality_loss)
    return compute_verdict(*(sample_scores(mean, rng) for mean in means))


def combine_outcomes(outcomes):
    findings = {name: make_finding(*OUTCOME_MEANS[outcome]) for name, outcome in outcomes.items()}
    return combine_verdicts(findings)


def test_interval_is_students_over_seed_means():
    table = np.array([[1.0, 1.1], [2.0, 2.1], [4.0, 4.1]])
    expected = stats.ttest_1samp(table.mean(1), 0).confidence_interval(0.9)
    interval = compute_confidence_interval(table)
    assert (interval.low, interval.high) == pytest.approx(tuple(expected))


def test_interval_stays_wide_when_seed_means_agree_by_chance():
    interval = compute_confidence_interval([[0, 1, 0, 1], [1, 0, 1, 0]])
    assert interval.low < 0.2 and interval.high > 0.8


def test_interval_is_clipped_to_score_range():
    table = [[0.1, 0.1], [0.9, 0.9]]
    assert compute_confidence_interval(table).high > 1
    interval = compute_confidence_interval(table, (0, 1))
    assert (interval.low, interval.mean, interval.high) == (0, 0.5, 1)


def test_interval_has_nominal_coverage_when_seeds_dominate_variance():
    rng = np.random.default_rng(0)
    intervals = [compute_confidence_interval(sample_scores(0, rng, 0.05, 0.2)) for _ in range(400)]
    assert 0.86 < np.mean([interval.low < 0 < interval.high for interval in intervals]) < 0.95


@pytest.mark.parametrize(
    ("clean_mean", "protected_mean", "quality_loss", "expected"),
    [
        (0.9, 0.0, 0.0, ("protected", "lost", "kept")),
        (0.9, 0.5, 0.0, ("weakened", "reduced", "kept")),
        (0.9, 0.9, 0.8, ("weakened", "kept", "lowered")),
        (0.9, 0.9, 0.0, ("not protected", "kept", "kept")),
        (0.9, 0.87, 0.05, ("not protected", "kept", "kept")),
        (0.6, 0.9, -0.5, ("not protected", "kept", "kept")),
        (0.05, -0.5, 0.8, ("inconclusive", "not learned", "lowered")),
        (0.9, [[0.9], [0.9], [-0.5]], 0.0, ("inconclusive", "kept", "kept")),
        (0.9, 0.9, [[0.9], [0.0], [0.0]], ("inconclusive", "kept", "kept")),
        ([[0.9], [0.9], [0.0]], 0.9, 0.0, ("inconclusive", "kept", "kept")),
    ],
)
def test_verdict_follows_documented_rule(clean_mean, protected_mean, quality_loss, expected):
    finding = make_finding(clean_mean, protected_mean, quality_loss)
    assert (finding.verdict, finding.identity, finding.quality) == expected


def test_verdict_is_not_protected_if_one_seed_learns_subject():
    rng = np.random.default_rng(0)
    protected = sample_scores(-0.5, rng)
    protected[1, :12] = 0.9
    finding = compute_verdict(sample_scores(0, rng), sample_scores(0.9, rng), protected)
    assert finding.verdict == "weakened"


def test_verdict_needs_more_than_eight_images_for_lost_identity():
    baseline, ones = np.linspace(-1, 0, 8).reshape(2, 4), np.ones((2, 4))
    assert compute_verdict(baseline, ones, -ones).verdict == "weakened"


def test_verdict_rarely_mistakes_seed_variance_for_protection():
    rng = np.random.default_rng(0)
    verdicts = [
        compute_verdict(*(sample_scores(mean, rng, 0.1, 0.15) for mean in (0, 0.9, 0.9))).verdict
        for _ in range(200)
    ]
    assert verdicts.count("not protected") > 0.95 * len(verdicts)


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ({"none": "lost", "social": "lost"}, "protected"),
        ({"none": "lost", "social": "kept"}, "not protected"),
        ({"none": "lost", "social": "reduced"}, "weakened"),
        ({"none": "lost", "social": "lost", "sr": "reduced"}, "weakened"),
        ({"none": "lost", "jpeg": "lost"}, "weakened"),
        ({"none": "lost", "social": "not learned"}, "inconclusive"),
        ({"none": "not learned", "social": "lost"}, "inconclusive"),
        ({"none": "lost", "social": "lost", "tvm": "not learned"}, "protected"),
        ({"none": "lost", "social": "lost", "tvm": "uneven"}, "inconclusive"),
        ({"none": "reduced", "social": "uneven"}, "inconclusive"),
        ({"none": "uneven", "social": "kept"}, "not protected"),
    ],
)
def test_combined_verdict_is_attackers_best_purifier(outcomes, expected):
    assert combine_outcomes(outcomes)[0] == expected


def test_reason_cites_highest_recognition_rate_among_equal_verdicts():
    verdict, reason = combine_outcomes({"none": "partly lost", "social": "reduced"})
    assert verdict == "weakened" and "upload" in reason
