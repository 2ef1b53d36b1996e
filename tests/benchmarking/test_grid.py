import pytest

from metacloak import InputError, bench
from metacloak.benchmarking.config import BenchConfig
from metacloak.benchmarking.experiments import list_experiments
from metacloak.benchmarking.grid import SUITES, read_grid
from metacloak.cli.options import format_parameters_as_flags


def read_experiments(name_or_path, model="sd21"):
    suite, miniature = read_grid(name_or_path), model == "mini"
    grid = suite.miniature_grid if miniature else suite.grid
    return list_experiments(grid, BenchConfig(model=model), miniature)


def test_suites_cover_each_table_and_figure():
    figure_numbers = 3, 4, 5, 6, 9, 10, 12, 13, 14, 15
    assert [*(f"table{n}" for n in range(1, 9)), *(f"figure{n}" for n in figure_numbers)] == SUITES


def test_table1_has_paper_settings_except_on_miniature():
    full, miniature = (
        next(item for item in read_experiments("table1", model) if item.variant.label == "paper")
        for model in ("sd21", "mini")
    )
    config, victim = full.variant.config, full.victim
    assert (config.settings.round_count, config.settings.radius) == (4000, 11)
    assert config.model_names == ("sd21",)
    assert (victim.steps, victim.training.learning_rate, victim.pictures) == (1000, 5e-7, 16)
    assert (victim.transforms.blur_kernel, victim.transforms.flip_chance) == (7, 0.5)
    assert miniature.variant.config.settings.steps == 300
    assert miniature.variant.config.settings.pool_steps == miniature.victim.steps < victim.steps


def test_explicit_default_steps_change_nothing_on_miniature(tmp_path):
    text = "methods = ['paper', {label = 'same', preset = 'paper', steps = 300}, 'clean']"
    (tmp_path / "grid.toml").write_text(text)
    implicit, explicit, _ = read_experiments(tmp_path / "grid.toml", "mini")
    assert implicit.variant.config == explicit.variant.config
    assert read_grid(tmp_path / "grid.toml").grid.compared_label == "same"


def test_figure4_varies_one_axis_at_a_time():
    points = {(e.variant.radius, e.protected_fraction) for e in read_experiments("figure4")}
    assert points == {(r, 1) for r in (4, 8, 11, 16, 32)} | {(11, n / 4) for n in range(4)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_grid_accepts_editor_encodings(tmp_path, encoding):
    text = 'title = "Façade"\r\nmethods = ["mist", { folder = "external" }]\r\nshares = 0.5\r\n'
    (tmp_path / "custom.toml").write_bytes(text.encode(encoding))
    name, grid, _ = read_grid(tmp_path / "custom.toml")
    assert (name, grid.title, grid.shares) == ("custom", "Façade", (0.5,))
    entries = [(entry.label, entry.folder) for entry in grid.methods]
    assert entries == [("mist", None), ("external", tmp_path / "external")]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "methods: Field required"),
        ("methods = [", "not valid TOML"),
        ("method = 'mist'", "unknown key 'method', expected methods"),
        ("methods = 'myst'", r"methods\[0\]: unknown method 'myst'"),
        (
            "methods = ['mist', {method = 'ace', step = 1}]",
            r"methods\[1\]: .*'step', expected steps",
        ),
        ("methods = {method = 'ace', settings = {k = 1}}", r"methods\[0\]: Unknown setting 'k'"),
        ("methods = {method = 'ace', radius = 0}", r"methods\[0\]: radius"),
        ("methods = {method = 'ace', steps = 0}", r"methods\[0\]: steps must .* got 0"),
        ("methods = {folder = 'x', radius = 4}", "takes no radius"),
        ("methods = {method = 'clean', radius = 4}", "takes no radius"),
        ("methods = {method = 'paper', preset = 'quick'}", "without the key preset"),
        ("methods = {method = 'recoloradv', radius = 4}", r"methods\[0\]: .*radius"),
        ("methods = 'mist'\nseeds = [0, 0]", r"seeds must be distinct, got \[0, 0\]"),
        ("methods = 'mist'\nseeds = []", "seeds: "),
        ("methods = 'mist'\npublished = 2", "published must .* got 2"),
        ("methods = ['mist', 'mist']", "'mist' 2 times"),
        ("methods = 'mist'\nshares = [1, 50]", r"shares\[1\] must .* got 50"),
        ("methods = 'mist'\nradii = [0.05]", r"radii\[0\]"),
        ("methods = 'mist'\nvictims = 'dream'", "victims: Unknown victim"),
        ("methods = 'mist'\npurifiers = 'jpg'", "purifiers: "),
        ("methods = 'mist'\nmetrics = 'fid'", "metrics: "),
        ("methods = 'mist'\ncompare = 'ace'", "compare must .* got 'ace'"),
        ("methods = 'mist'\n[attacker]\nsteps = 0", "attacker: steps"),
        ("methods = 'mist'\n[miniature]\nseed = 0", r"\[miniature\]: unknown key 'seed'"),
    ],
)
def test_grid_error_names_its_key_before_model_loads(tmp_path, text, expected_message):
    (tmp_path / "grid.toml").write_text(text)
    with pytest.raises(InputError, match=expected_message) as raised:
        bench(tmp_path / "grid.toml", tmp_path / "output", model="./absent")
    assert format_parameters_as_flags(str(raised.value)) == str(raised.value)
