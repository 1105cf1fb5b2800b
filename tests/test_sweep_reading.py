"""Reading sweep files: the forms that the docs allow, `extends`, and the messages for wrong files."""

import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from extractlab.cli import app
from extractlab.errors import InputError
from extractlab.tune.reading import read_spec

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
        (
            CLEAN.replace("0.35", "35e-2").replace("max_queries", "Max-Queries").replace("1000", "1e3"),
            "utf-8",
        ),
    ],
)
def test_a_sweep_as_people_type_it_reads_as_the_clean_one(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[0.35, 1, 3]", "0,35", r"grids\.0\.35 is not a valid key. In braces, a comma ends a value"),
        ("1000", "1,000", "max_queries.1: Input should be greater than or equal to 1"),
        ("[0, 1]", "1,2", "seeds.0: 1,2 is not a number"),
        ("seeds", "Seeds: 3\nseeds", "seeds on line 8 is given twice"),
        ("seeds", "[a]: 3\nseeds", "not valid YAML"),
        ("typed", "2027-13-40", "not valid YAML"),
    ],
)
def test_what_yaml_would_misread_is_refused(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, CLEAN.replace(old, new))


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


def test_a_sweep_sets_the_settings_of_an_added_attack(tmp_path):
    """The attack is registered in a new process, before the sweep's keys are made."""
    extraction = (
        "format_version: 1\nkind: extraction\nvictim: {demo: digits}\ngrid: {seeds: 0, max_queries: 9, %s}"
    )
    distillation = CLEAN.replace("[0, 1]", "0").split("  - ")[0] + "  - {defense: none, %s}"
    files = (
        distillation % "attack: [slow, hard], attack_steps: [10, 1e3]",
        extraction % "attack: slow, attack_steps: 5, attack_rate: 3e-3",
        distillation % "attack: slow, attack_steps: 0",
        extraction % "attack_steps: 5",
    )
    for place, text in enumerate(files):
        (tmp_path / f"{place}.yaml").write_text(text)
    program = """
from pathlib import Path
from pydantic import PositiveInt
from extractlab.attacks.registry import ATTACKS

@ATTACKS.register
class Slow(ATTACKS["hard"]):
    name = "slow"
    steps: PositiveInt = 10
    rate: float = 0.1

from extractlab.workflows.sweep.plan import read_spec, trial_names

for path in sorted(Path().glob("*.yaml")):
    try:
        print(*trial_names(read_spec(path)))
    except ValueError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)

    assert done.stdout.splitlines() == [
        "slow_none_0_seed0 slow_none_0_seed0_steps1000 hard_none_0_seed0",
        "slow_9_seed0_steps5_rate0.003",
        "In 2.yaml: grids.0: attack_steps is wrong for slow: Input should be greater than 0.",
        "In 3.yaml: grid: attack_steps is a setting of none of these attacks: cryptanalytic, hard.",
    ], done.stderr
