"""Runs each command as a user who has installed the toys would. test_plugins.py reads what they leave."""

import shlex
from dataclasses import replace
from pathlib import Path

from typer.testing import CliRunner

from extractlab.attacks.registry import ATTACKS
from extractlab.cli import app
from extractlab.models.training import Recipe
from extractlab.runtime import ray_session
from extractlab.serve.deployment import bind
from extractlab.serve.hosting import ListenAddress, hosted
from extractlab.serve.plan import plan as plan_endpoint
from extractlab.serve.settings import EndpointSettings
from extractlab.workflows.audit import local, plan, pricing
from extractlab.workflows.subject import Networks

FILES = "--model model.toy --data rows.npz"

# Only the time is cut: one seed, one strength, brief training, no adaptive student, only the toys' curves.
BRIEF = {"seeds": 1, "quantiles": (), "networks": Networks(recipe=Recipe(epochs=5))}
plan.QUICK, plan.THOROUGH = replace(plan.QUICK, **BRIEF), replace(plan.THOROUGH, **BRIEF)
local.students = lambda adaptive: plan.students(False)
pricing.ATTACKS = {name: ATTACKS[name] for name in ("centroids", "solver")}


def run(name, line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    Path(f"{name}.txt").write_text(" ".join(result.stdout.split()))


with ray_session():
    run("check", f"check {FILES}")
    run("audit", f"audit {FILES} --thorough --max-queries 2000 --workers 0 --out audit")
    run("extract", f"extract {FILES} --max-queries 2000 --out extract")
    run("distillation", "sweep distillation.yaml --out distillation")
    run("extraction", "sweep extraction.yaml --out extraction")
    run("defend", f"defend {FILES} --defense blend --out bundle")
    endpoint = plan_endpoint(EndpointSettings(models={"toy": "bundle"}))
    with hosted(bind(endpoint, 1), ListenAddress()) as url:
        run("url", f"audit --url {url} --data rows.npz --quick --max-queries 3000 --out url")
