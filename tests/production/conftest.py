"""Small models of the kinds that teams really run, and the way from their files to an endpoint."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from starlette.testclient import TestClient

from extractlab.defenses.bundle import Bundle, load_bundle, save_bundle
from extractlab.defenses.guard.calibration import calibrate_guard
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.models.options import ModelOptions
from extractlab.serve.model import ServedModel
from extractlab.serve.routes import application
from extractlab.serve.service import Service
from extractlab.serve.settings import Limits
from extractlab.serve.usage import UsageTracker
from extractlab.workflows.opening import Sources, open_sources


@pytest.fixture(scope="session")
def payments():
    """Features of every type, with gaps, and labels that depend on each."""
    rng, n = np.random.default_rng(0), 600
    x = pd.DataFrame(
        {
            "amount": rng.lognormal(3, 1, n).round(2),
            "hour": rng.integers(24, size=n),
            "abroad": rng.random(n) < 0.3,
            "income": np.where(rng.random(n) < 0.15, np.nan, rng.normal(50, 9, n).round(1)),
            "merchant": rng.choice(["travel", "fuel", "Café", "crypto"], n),
            "channel": rng.choice(np.array(["web", "pos", np.nan], object), n),
        }
    )
    risk = np.log(x.amount) - 3 + (x.hour < 6) + x.abroad + x.income.isna() + 2 * (x.merchant == "crypto")
    return x, (risk + (x.channel == "web") + rng.normal(0, 0.3, n) > 1.5).astype(int)


@pytest.fixture
def served(tmp_path):
    """`served(model, data, **options)`: a client of its undefended bundle, read back from its folder."""

    def start(model, data, target=None, **options):
        victim, data = open_sources(Sources(model, data, target, ModelOptions(**options)))
        rows, folder = data.rows, tmp_path / f"bundle{len(list(tmp_path.glob('bundle*')))}"
        bundle = Bundle(victim, UNDEFENDED, None, class_names=rows.class_names)
        guard = calibrate_guard(bundle, rows.x[::2], rows.x[1::2])
        save_bundle(replace(bundle, guard=guard), folder, rows.x)
        tracker = UsageTracker(["m"], None)

        async def call_tracker(method, *arguments):
            return getattr(tracker, method)(*arguments)

        service = Service(
            [ServedModel("m", load_bundle(folder), guarded=True)], call_tracker, False, Limits()
        )
        client = stack.enter_context(TestClient(application(service)))
        client.folder = folder
        return client

    with ExitStack() as stack:
        yield start


@pytest.fixture
def saved(tmp_path):
    def save(x, y, form):
        rows, path = x.assign(label=y), tmp_path / f"rows.{form}"
        if form == "frame":
            return rows
        {"csv": rows.to_csv, "parquet": rows.to_parquet, "xlsx": rows.to_excel}[form](path, index=False)
        return path

    return save
