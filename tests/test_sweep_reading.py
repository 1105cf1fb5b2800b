"""Reading sweep files: YAML as people type it, `extends`, and the messages for wrong files."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from extractlab.cli import app
from extractlab.errors import InputError
from extractlab.tune.reading import read_spec
from extractlab.tune.yaml_text import load_yaml

CLEAN = """# café
format_version: 1
kind: distillation
name: typed
data: {name: digits}
holdout: 0.15
seeds: [0, 1]
teacher: {architecture: mlp}
proxy: {architecture: mlp}
student: {architecture: mlp}
grids:
  - {defense: ads-c, strength: [0.35, 1, 3], max_queries: [1000]}
"""
SPEC = """
format_version: 1
kind: distillation
name: mine
data: {name: cifar10}
teacher: {architecture: cnn, recipe: {epochs: 2}}
proxy: {architecture: mlp}
student: {}
seeds: [0, 1]
grids:
  - {defense: ads-c, strength: [1, 3]}
  - {attack: [soft, hard], defense: ads-c, strength: 3.0, gate: 1, seeds: 0}
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "sweep.yaml").write_text(text, encoding)
    return read_spec(tmp_path / "sweep.yaml")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((CLEAN, encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        (
            CLEAN.replace("format_version", "Format Version").replace("defense: ads-c", "DEFENSE: ADS-C"),
            "utf-8",
        ),
        (CLEAN.replace("0.15", "0,15").replace("distillation", "Distillation"), "utf-8"),
        (CLEAN.replace(", ", ","), "utf-8"),
        (CLEAN.replace(": ", ":\xa0").replace("max_queries", "Max-Queries").replace("1000", "1e3"), "utf-8"),
    ],
)
def test_a_sweep_as_people_type_it_reads_as_the_clean_one(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0.35", "0,05", "line 12 has 0,05"),
        ("[0.35, 1, 3]", "0,35", "line 12 has 0,35"),
        ("[1000]", "[0,5]", "max_queries.0: Input should be greater than or equal to 1"),
        ("[0.35, 1, 3]", "1,5", "line 12 has 1,5"),
        ("1000", "1,000", "line 12 has 1,000"),
        ("[0, 1]", "1,2", "line 7 has 1,2"),
        ("seeds", "Seeds: 3\nseeds", "seeds is given twice"),
    ],
)
def test_what_yaml_would_misread_is_refused(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("strength: [1,2]", [1, 2]),
        ("strength: [0,5]", [0, 5]),
        ("strength: [0,35, 1]", [0, 35, 1]),
        ("max_queries: [100,500]", [100, 500]),
        ("seeds: [01,02]", [1, 2]),
        ("persistent: {1: 2,2: 1}", {1: 2, 2: 1}),
        ("flip: [yes, No, on, true]", [True, False, True, True]),
        ("name: n", "n"),
        ("name: 1e6", "1e6"),
        ("name: 0,5", "0,5"),
        ("name: Δt", "Δt"),
        ("a: [&base {Batch Size: 2}, {<<: *base, batch-size: 3}]", [{"batch_size": 2}, {"batch_size": 3}]),
    ],
)
def test_valid_yaml_loads_as_yaml_says(tmp_path, text, value):
    (tmp_path / "sweep.yaml").write_text(text, "utf-8")
    assert list(load_yaml(tmp_path / "sweep.yaml").values()) == [value]


def test_a_file_replaces_keys_of_its_base_adds_grids_and_keeps_paths(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text(SPEC.replace("cifar10", "cifar10, root: pictures"))
    (tmp_path / "base/b.yaml").write_text("extends: a.yaml\nname: b")
    (tmp_path / "c.yaml").write_text(
        "extends: [base/b.yaml, base/a.yaml]\nseeds: 7\ngrids: [{defense: none}]"
    )
    spec = read_spec(tmp_path / "c.yaml")
    assert (spec.name, spec.seeds, len(spec.grids)) == ("b", [7], 3)
    assert spec.data.root == tmp_path / "base/pictures"


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("epochs", "epoch", "teacher.recipe.epoch is not a valid key; the nearest is epochs"),
        ("gate", "gait", r"grids\.1\.gait is not a valid key; the nearest is gate"),
        ("name: cifar10", "file: a.npz, image: {hieght: 1}", "data.image.hieght .* nearest is height"),
        ("name: mine", "name: mine\nextend: a.yaml", "the nearest is extends"),
        ("kind:", "knid:", "the nearest is kind"),
        ("distillation", "distilation", "the nearest is distillation"),
        ("cifar10", "cifar-100", "the nearest is cifar100"),
        ("cnn", "resnet-56", "the nearest is resnet56"),
        ("hard", "hardd", "the nearest is hard"),
        ("ads-c", "adsc", "the nearest is ads-c"),
        ("ads-c, strength: 3.0, gate: 1", "noise, strength: 1, gate: 0.9", "gate does not apply to noise"),
        ("[1, 3]", "[1, -3]", "strength of ads-c must be"),
        (", strength: [1, 3]", "", "ads-c needs a strength"),
        ("epochs: 2", "epochs: 2, warmup_epochs: 5", "fewer than epochs"),
        ("cnn,", "cnn, model: a.pt,", "not both"),
        ("cifar10", "cifar10, test_share: 0.5", "goes only with file"),
        ("name: mine", "name: mine\nepsilon: 0", "epsilon"),
        ("name: mine", "name: mine\nepsilon: auto", "the word calibrated"),
        ("name: mine", "extends: spec.yaml", "extends itself"),
        ("name: mine", "extends: gone.yaml", "Cannot read the sweep file gone.yaml"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, monkeypatch, right, wrong, cause):
    monkeypatch.chdir(tmp_path)
    Path("spec.yaml").write_text(SPEC.replace(right, wrong))
    with pytest.raises(InputError, match=cause):
        CliRunner().invoke(app, ["sweep", "spec.yaml", "--dry-run"], catch_exceptions=False)
