"""Copies the demo digits victim through its ADS-C endpoint, then under each setting that may stop that.

The client is `extract --url`. Afterwards its copy is scored against the undefended victim, which the client
never sees, and each setting's cost is measured on what it serves for the held-out rows.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from ray.serve.context import _get_global_client

from extractlab.analysis.wording import percent
from extractlab.data.public.catalog import load_digits
from extractlab.data.splits import Splits, split
from extractlab.defenses.bundle import Bundle, save_bundle
from extractlab.defenses.composition import flip_thresholds
from extractlab.defenses.strengths import strength_grid
from extractlab.evaluation.metrics import agreement_on, random_agreement, share
from extractlab.progress import Progress
from extractlab.runtime import ray_session, temporary_environment
from extractlab.serve.deployment import bind
from extractlab.serve.hosting import hosted
from extractlab.serve.keys import add_key
from extractlab.serve.plan import plan
from extractlab.serve.settings import EndpointSettings
from extractlab.targets.endpoint.address import KEY_VARIABLE
from extractlab.targets.endpoint.session import QUERIES_FILE
from extractlab.targets.meter import FAILED_REQUESTS
from extractlab.targets.random_inputs import inside
from extractlab.workflows.arguments import AttackOptions
from extractlab.workflows.defend import choose_protection, defend_sources
from extractlab.workflows.extract.command import extract_endpoint
from extractlab.workflows.opening import Sources
from extractlab.workflows.remote import Remote

TARGET, KEY, SEED = 0.999, "benchmark-key", 0
KILL_AT = 300_000  # rows, or a third of the budget if that is less
HEADING = (
    "| Case | Served accuracy | Labels changed | Status | Client's count | Of those, failed | Server's count "
    "| Requests | Seconds | Agreement, held-out rows | Agreement, random inputs |\n" + "|---" * 11 + "|"
)


@dataclass(frozen=True)
class Case:
    kill: bool = False
    labels_only: bool = False
    key_budget: int | None = None
    bounds: tuple[float, float] | None = None  # the attacker is told them, and is scored inside them
    input_step: float = 0.0
    flipped: float = 0.0  # the share of the labels that min_strength is chosen to change


CASES = {
    "ads-c": Case(),
    "killed": Case(kill=True),
    "labels-only": Case(labels_only=True),
    "key-300k": Case(key_budget=300_000),
    "key-1k": Case(key_budget=1000),
    "bounds": Case(bounds=(0.0, 1.0)),
    "rounding": Case(input_step=1 / 16),  # the pixels' own step
    "min-strength": Case(flipped=0.01),
}


def adjusted(bundle: Bundle, case: Case, splits: Splits) -> Bundle:
    defense, pool = bundle.defense.with_settings(input_step=case.input_step), splits.pool.x
    if case.flipped:
        thresholds = flip_thresholds(bundle.victim.logits(pool), bundle.penalty(pool))
        defense = defense.with_settings(min_strength=strength_grid(thresholds, (case.flipped,))[0])
    return replace(bundle, defense=defense, labels_only=case.labels_only, bounds=case.bounds)


def spent(url: str) -> int:
    return httpx.get(f"{url}/usage", headers={"X-API-Key": KEY}, trust_env=False, timeout=60).json()["spent"]


def requests(url: str, keys: Path) -> int:
    operator = {"X-API-Key": add_key(keys, "operator", 0, operator=True)}
    metrics = httpx.get(f"{url}/metrics", headers=operator, trust_env=False, timeout=60)
    families = text_string_to_metric_families(metrics.text)
    samples = (sample for family in families for sample in family.samples)
    return int(sum(sample.value for sample in samples if sample.name == "extractlab_requests_total"))


def kill_replica(url: str, rows: int, killed: threading.Event) -> None:
    while spent(url) < rows:
        time.sleep(0.5)
    (application,) = _get_global_client().get_serve_details()["applications"].values()
    (deployment,) = application["deployments"].values()
    os.kill(deployment["replicas"][0]["pid"], signal.SIGKILL)
    killed.set()


def measure(name: str, demo: Bundle, splits: Splits, budget: int, folder: Path) -> tuple[str, bool]:
    """The case's line of the table, and whether it met its target, if it has one."""
    case, victim, pool, held_out = CASES[name], demo.victim, splits.pool, splits.evaluation
    bundle, killed = adjusted(demo, case, splits), threading.Event()
    save_bundle(bundle, folder / "bundle")
    (folder / "keys").write_text(f"{KEY} {case.key_budget or 'unlimited'}\n")
    planned = plan(EndpointSettings(models={"digits": folder / "bundle"}, keys=folder / "keys"))
    with hosted(bind(planned, 1)) as url, Progress() as progress:
        if case.kill:
            arguments = (url, min(KILL_AT, budget // 3), killed)
            threading.Thread(target=kill_replica, args=arguments, daemon=True).start()
        started, settings = time.perf_counter(), AttackOptions(SEED, budget, 0, case.bounds)
        copy = extract_endpoint(
            Remote(url), Sources(data=(pool.x, pool.y)), folder / "copy", settings, progress
        )
        seconds, counted, asked = time.perf_counter() - started, spent(url), requests(url, folder / "keys")
    rows = held_out.x[inside(held_out.x, case.bounds)]
    failed = json.loads((folder / "copy" / QUERIES_FILE).read_text())["purposes"][FAILED_REQUESTS]
    served, queries = bundle.answer(held_out.x).labels, copy.record.queries
    scores = (
        agreement_on(copy.model, [(rows, victim.logits(rows).argmax(dim=1))]),
        random_agreement(copy.model, victim, pool.x, SEED, bounds=case.bounds),
    )
    cells = (
        name,
        percent(share(served == held_out.y)),
        f"{int((served != victim.logits(held_out.x).argmax(dim=1)).sum())} of {len(held_out)}",
        f"`{copy.record.status}`",
        *(f"{count:,}" for count in (queries, failed, counted, asked, round(seconds))),
        *(f"{percent(score.rate)} (most common label {score.majority_share:.0%})" for score in scores),
    )
    met = queries - failed <= counted <= queries and killed.is_set() == case.kill
    if name in ("ads-c", "killed"):
        met = met and min(score.rate for score in scores) >= TARGET and (case.kill or not failed)
    return f"| {' | '.join(cells)} |", met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--max-queries", type=int, default=3_000_000, help="the client's budget in each case")
    arguments, missed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.chdir(folder)  # MLflow's artifacts go to the working folder
        variables = {KEY_VARIABLE: KEY, "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
        with temporary_environment(variables), ray_session():
            with Progress() as progress:
                protection = choose_protection(None, None, {}, labels_only=False, bounds=None)
                demo = defend_sources(Sources(), protection, folder / "demo", progress, seed=SEED).bundle
            print(HEADING)
            for name in dict.fromkeys(arguments.cases):
                line, met = measure(
                    name, demo, split(load_digits(), SEED), arguments.max_queries, folder / name
                )
                print(line, flush=True)
                missed += [] if met else [name]
    if missed:
        sys.exit(f"The counts differ, no replica was killed, or agreement is under {TARGET:.1%}: {missed}")


if __name__ == "__main__":
    main()
