"""A package beside extractlab adds attacks, defenses and a model format, by entry points alone."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from extractlab.defenses.registry import DEFENSES

HERE = Path(__file__).parent
TOY_FORMAT = HERE.parent / "models/toy_format.py"
ENTRY_POINTS = """
[extractlab.attacks]
centroids = toys:Centroids
solver = toys:LinearFit
[extractlab.defenses]
blend = toys:Blend
haze = toys:Haze
[extractlab.model_formats]
toy = toy_format:TOY_FORMAT
"""
DISTILLATION = """
format_version: 1
kind: distillation
name: toys
data: {file: rows.npz}
teacher: {model: model.toy}
proxy: {recipe: {epochs: 1}}
student: {recipe: {epochs: 5}}
seeds: 0
grids:
  - {attack: [hard, centroids], defense: none}
  - {attack: soft, defense: blend, strength: 2, power: [1, 3]}
"""
EXTRACTION = """
format_version: 1
kind: extraction
victim: {model: model.toy, data: rows.npz}
grid: {attack: [centroids, solver], seeds: 0, max_queries: [30, 300]}
"""


@pytest.fixture(scope="module")
def used(tmp_path_factory, new_store):
    """The folder in which use_toys.py has run, on a Ray of its own that has the toys installed."""
    site, folder = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("toys")
    for module in (HERE / "toys.py", TOY_FORMAT):
        shutil.copy(module, site)
    (package := site / "toys-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: toys\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(ENTRY_POINTS)

    rng = np.random.default_rng(0)
    centres, y = 1.5 * rng.normal(size=(3, 6)), rng.integers(3, size=1600)
    np.savez(folder / "rows.npz", x=centres[y] + rng.normal(size=(1600, 6)), y=y)
    runpy.run_path(str(TOY_FORMAT))["write_toy"](folder / "model.toy", centres, -(centres**2).sum(axis=1) / 2)
    (folder / "distillation.yaml").write_text(DISTILLATION)
    (folder / "extraction.yaml").write_text(EXTRACTION)
    path = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "MLFLOW_TRACKING_URI": new_store(folder / "mlflow.db")}
    subprocess.run([sys.executable, HERE / "use_toys.py"], cwd=folder, env=environment, check=True)
    return folder


def left_by(folder, name):
    """A command's results.csv, its report.html, and what it printed."""
    page, printed = ((folder / path).read_text() for path in (f"{name}/report.html", f"{name}.txt"))
    return pd.read_csv(folder / name / "results.csv"), page, " ".join(printed.split())


def test_an_audit_runs_the_added_student_against_every_defense_the_added_one_too(used):
    table, page, _ = left_by(used, "audit")
    settings = table.fillna({"variant": ""}).set_index(["defense", "strength", "variant"])
    assert set(settings[settings.attack == "centroids"].index) == set(
        settings[settings.attack == "soft"].index
    )
    assert table[(table.attack == "centroids") & (table.labels_changed == 0)].agreement.min() > 0.9
    blended = table[table.defense == "blend"]
    assert (set(blended.strength), set(blended.power), set(blended.labels_changed)) == ({0.5}, {1}, {0})
    assert (blended.served_kl > 0.1).all()
    assert '<th scope="col">Centroids</th>' in page
    assert "Blending at strength 0.5" in page
    assert "a toy model" in page


def test_a_thorough_audit_ranks_every_defense_and_attacks_moved_boundaries(used):
    table, page, _ = left_by(used, "audit")
    assert set(table.defense) == {*DEFENSES, "blend", "haze"} - {"ads-clipped"}
    assert (table.queries <= table.max_queries).all()
    assert table.served_kl.between(0, 1e6).all()
    variants = table[table.attack == "solver"].variant.fillna("")
    assert [variant.partition("=")[0] for variant in variants] == ["", "min_strength", "input_step"]
    assert "ModelGuard-W with ε = 1" in page


def test_an_audit_recommends_the_added_defense_and_its_commands_deploy_all_of_the_advice(used):
    advice = json.loads((used / "audit/summary.json").read_text())["recommendation"]
    started, customer, other = json.loads((used / "served.json").read_text())
    assert advice["serving"] == "haze"
    assert "Serve with haze" in (used / "audit.txt").read_text()
    assert customer["budget"] == advice["limit"] > 0
    assert "Guard      alert" in started
    assert customer["label"] == other["label"]
    assert customer["probabilities"] != other["probabilities"]  # which no other defense would make them


def test_an_audit_runs_an_added_extraction_and_its_queries_are_counted(used):
    table, page, _ = left_by(used, "audit")
    fits = table[table.attack == "solver"]
    assert list(fits.queries) == [40] * 3  # undefended, and against the two settings that move the boundary
    assert (fits.status.iloc[0], fits.agreement.iloc[0]) == ("exact", 1)
    assert page.count("Linear fit <small>against ") == 2


def test_an_audit_prices_the_added_attacks(used):
    curves = pd.read_csv(used / "audit/curves.csv")
    assert set(curves[curves.attack == "centroids"].attacker_has) == {"data", "nothing"}
    prices = json.loads((used / "audit/summary.json").read_text())["prices"]
    (clone,) = (each for each in prices if (each["serving"], each["goal"]) == ("probabilities", "clone"))
    # Six weights and a bias for each class take seven answers.
    assert (clone["attack"], clone["queries"], clone["limit"]) == ("solver", 7, 2)


def test_a_distillation_sweep_takes_the_student_and_the_defenses_own_setting(used):
    table, page, _ = left_by(used, "distillation")
    assert list(table.attack) == ["hard", "centroids", "soft", "soft"]
    assert list(table.power[2:]) == [1, 3]
    assert table.served_kl[2] != table.served_kl[3]
    assert '<th scope="col">Centroids</th>' in page
    assert "Blending at strength 2 (power=3)" in page


def test_an_extraction_sweep_draws_a_curve_for_each_added_attack(used):
    table, page, printed = left_by(used, "extraction")
    assert table.groupby("attack").queries.agg(list).to_dict() == {"centroids": [30, 300], "solver": [30, 40]}
    assert "Nearest centroid" in page
    assert "Linear fit" in page
    assert "30 queries gave an exact copy that agrees on 100% of 100,000 random inputs" in printed


def test_an_audit_of_a_url_runs_both_against_the_served_toy_model_and_defense(used):
    table, page, _ = left_by(used, "url")
    assert list(table.attack) == ["soft", "hard", "centroids", "solver", "cryptanalytic"]
    assert table.set_index("attack").agreement["centroids"] > 0.9
    assert '<th scope="row">Nearest centroid</th>' in page
    assert '<th scope="row">Linear fit</th>' in page
    sent = json.loads((used / "url/queries.json").read_text())
    assert sent["purposes"]["solver"] == table.set_index("attack").queries["solver"] == 40
    assert sent["queries"] == sum(sent["purposes"].values()) <= 1200


def test_the_other_commands_take_the_format_and_the_defense(used):
    assert "a toy model" in (used / "check.txt").read_text()
    assert json.loads((used / "extract/result.json").read_text())["random_inputs"]["rate"] > 0.9
    assert (used / "defend.txt").read_text().startswith("Blending at strength 0.5, for model.toy")
    manifest = json.loads((used / "bundle/manifest.json").read_text())
    assert (manifest["defense"]["name"], manifest["defense"]["power"]) == ("blend", 1)
