"""Statistics, tables and plots, from records with known scores."""

import csv
import io
import itertools

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.container import BarContainer

from metacloak.benchmarking import plots
from metacloak.benchmarking.published import build_published_columns
from metacloak.benchmarking.records import Record
from metacloak.benchmarking.statistics import compare_groups, get_baselines, group_records
from metacloak.benchmarking.table_formats import format_csv, format_latex, format_markdown
from metacloak.benchmarking.tables import (
    Column,
    Number,
    build_result_table,
    build_significance_table,
)

DEFAULT_FIELDS = {
    "victim": "dreambooth",
    "target": "sd21",
    "transform": True,
    "purifier": "none",
    "share": 1.0,
    "radius": 11,
    "seed": 0,
    **dict.fromkeys(["error", "psnr", "ssim", "lpips", "seconds", "work"]),
}
CLEAN_FIELDS = {"share": 0.0, "radius": None}


def make_records(label, subject_scores, metric="sds", **fields):
    return [
        Record.model_construct(
            label=label,
            subject=str(index),
            scores={metric: list(scores)},
            **DEFAULT_FIELDS | fields,
        )
        for index, scores in enumerate(subject_scores)
    ]


def get_column(table, title):
    return next(column.values for column in table if column.title == title)


def compute_exact_p_value(differences):
    """Enumerate every assignment of signs to the ranks."""
    ranks = np.abs(differences).argsort().argsort() + 1
    rank_sums = np.array(list(itertools.product((0, 1), repeat=len(differences)))) @ ranks
    observed_sum = ranks[differences > 0].sum()
    return min(1, 2 * min((rank_sums <= observed_sum).mean(), (rank_sums >= observed_sum).mean()))


@pytest.mark.parametrize("seed", range(3))
def test_statistics_match_appendix_b1_and_exact_wilcoxon(seed):
    first, second = np.random.default_rng(seed).normal(size=(2, 5, 3))
    group, baseline = group_records(make_records("a", first) + make_records("b", second)[::-1])
    mean = first.sum() / 15
    std = (((first - mean) ** 2).sum() / 15) ** 0.5
    assert group.compute_mean_std("sds") == pytest.approx((mean, std))
    differences = first - second
    p_values = map(compute_exact_p_value, (differences.ravel(), differences.mean(1)))
    assert compare_groups(group, baseline, "sds") == pytest.approx((differences.mean(), *p_values))


@pytest.mark.parametrize(
    ("subject_count", "shift", "expected_marks"), [(8, -1, "*†"), (3, -1, "*"), (8, 1, "")]
)
def test_subject_mark_requires_enough_subjects(subject_count, shift, expected_marks):
    scores, noise = np.random.default_rng(0).normal(size=(2, subject_count, 16))
    records = make_records("clean", scores + 5, **CLEAN_FIELDS) + make_records("baseline", scores)
    groups = group_records(records + make_records("new", scores + shift + noise / 9))
    numbers = get_column(build_result_table(groups, ["sds"], "new"), "sds")
    assert [number.significance_marks for number in numbers] == ["", "", expected_marks]
    table = build_significance_table(groups, ["sds"], "new")
    assert get_column(table, "against") == ("clean", "baseline")


def test_baselines_prefer_equal_radius():
    scores = np.random.default_rng(0).normal(size=(8, 16))
    records = make_records("fixed", scores - 5, radius=16) + make_records(
        "new", scores - 1, radius=8
    )
    records += make_records("swept", scores, radius=8) + make_records("swept", scores, radius=16)
    groups = group_records(records)
    assert get_baselines(groups[1], groups) == [groups[0], groups[2]]
    assert not get_column(build_result_table(groups, ["sds"], "new"), "sds")[1].significance_marks


def test_failed_cell_is_counted_and_not_paired():
    records = make_records("a", [[9, 9]], error="out of memory")
    records += make_records("a", [[0, 0], [1, 2]])[1:] + make_records("b", [[5, 5], [2, 3]])
    groups = group_records(records)
    assert compare_groups(*groups, "sds").mean_difference == -1
    table = build_result_table(groups, ["sds"], "a")
    values = [get_column(table, title)[0].value for title in ("subjects", "failed cells", "sds")]
    assert values == [1, 1, 1.5]


@pytest.mark.parametrize(
    ("table_number", "data_path", "label", "fields", "expected_sds"),
    [
        (1, "vgg", "paper", {}, 0.432),
        (1, "sets/CelebA-HQ", "mist", {}, 0.866),
        (1, "", "standard", {}, None),
        (1, "", "paper", {"radius": 16}, None),
        (1, "", "clean", CLEAN_FIELDS, 0.903),
        (4, "celeba", "paper", {"transform": False, "purifier": "sr"}, 0.876),
        (4, "", "clean", {"purifier": "sr"}, None),
        (7, "", "paper", {"share": 0.75}, 0.655),
        (8, "", "paper", {"radius": 32}, 0.163),
    ],
)
def test_published_columns_match_row(table_number, data_path, label, fields, expected_sds):
    groups = group_records(make_records(label, [[0]], **fields))
    table = build_published_columns(groups, table_number, data_path)
    assert get_column(table, "sds") == [expected_sds and Number(expected_sds)]
    assert all(column.full_title.startswith("published") for column in table)


def test_formats_escape_label():
    label = "=1+1|<b>\n\\input{x} 5% a_b"
    table = build_result_table(group_records(make_records(label, [[-1, -2]])), ["sds"], label)
    (row,) = csv.DictReader(io.StringIO(format_csv(table)))
    assert (row["method"], row["sds"], row["sds deviation"]) == (f"'{label}", "-1.5", "0.5")
    assert r"| =1+1\|\<b\> \\input{x} 5% a\_b | 1 | -1.500 ± 0.500 |" in format_markdown(table)
    latex = format_latex(table, "", "name")
    assert r"\textbackslash{}input\{x\} 5\% a\_b & $1$ & $-1.500 \pm 0.500$" in latex


@pytest.mark.parametrize(
    ("metric", "expected_title", "expected_bold_means"),
    [("sds", r"sds $\downarrow$", [1, 4]), ("brisque", r"brisque $\uparrow$", [2, 5])],
)
def test_latex_bolds_best_score_against_each_attacker(metric, expected_title, expected_bold_means):
    records = []
    for label, purifier, mean in ("a", "none", 1), ("b", "none", 2), ("a", "sr", 5), ("b", "sr", 4):
        records += make_records(label, [[mean]], metric, purifier=purifier)
    records += make_records("a", [[3]], metric, purifier="tvm")  # has no baseline
    latex = format_latex(build_result_table(group_records(records), [metric], "b"), "", "my grid")
    assert [mean for mean in range(6) if rf"\mathbf{{{mean}.000}}" in latex] == expected_bold_means
    for expected in (
        expected_title,
        r"\toprule",
        r"\midrule",
        r"\bottomrule",
        r"\label{tab:my-grid}",
    ):
        assert expected in latex


def test_latex_splits_long_table_and_labels_it_once():
    latex = format_latex([Column("p", [Number(1.5e-7)] * 40, ".2g")], "Caption", "tests")
    assert latex.count(r"$1.5 \times 10^{-7}$") == 40
    assert (latex.count(r"\begin{table*}"), latex.count(r"\label")) == (2, 1)


@pytest.mark.parametrize(
    ("subject_scores", "expected_bar"), [([[0, 2], [5, 5]], [1, 5]), ([[0, 2]], [0, 2])]
)
def test_error_bar_is_one_standard_error(subject_scores, expected_bar):
    figure = plots.plot_strength(group_records(make_records("a", subject_scores)), "sds")
    (bars,) = (item for item in figure.axes[0].containers if isinstance(item, BarContainer))
    (segment,) = bars.errorbar.lines[2][0].get_segments()
    assert segment[:, 0].tolist() == pytest.approx(expected_bar)


@pytest.mark.filterwarnings("error")  # matplotlib warns if the labels leave no room for the axes
def test_plots_contain_whole_labels():
    long_label = "a method with a very long descriptive label, " * 4
    records = make_records("clean", [[3, 4]], **CLEAN_FIELDS) + make_records("fixed", [[2, 3]])
    for radius, purifier in itertools.product([4, 8], ["none", "jpeg+noisy-upscale"]):
        records += make_records(long_label, [[1, radius]], radius=radius, purifier=purifier)
    groups = group_records(records)
    curves = plots.plot_curves(groups, ["sds"], "radius")
    assert len(curves.legends[0].get_texts()) == 4
    for figure in curves, plots.plot_strength(groups, "sds"):
        FigureCanvasAgg(figure)
        figure.draw_without_rendering()
        content_box = figure.get_tightbbox()
        assert all(figure.bbox_inches.contains(*corner) for corner in content_box.corners())


def test_wavelet_bands_match_haar_definition():
    delta = np.random.default_rng(0).normal(size=(4, 6, 3))
    a, b, c, d = (delta[y::2, x::2] for y in (0, 1) for x in (0, 1))
    expected = np.array([a + b + c + d, a + b - c - d, a - b + c - d, a - b - c + d]) / 2
    np.testing.assert_allclose(plots.compute_wavelet_bands(delta), expected, atol=1e-12)
