"""Audits four models through real MLServer, KServe, Triton and `mlflow models serve`, and locally.

The first three each need an environment of their own, with scikit-learn and pandas:
`pip install mlserver mlserver-sklearn`, `pip install kserve`, and `pip install nvidia-pytriton pillow`.
`--record` renews what the tests replay.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from hosting import Relay, running
from served_models import CASES, TARGET, fitted, table

import extractlab
from extractlab.attacks.budgets import STEPS_PER_DOUBLING, fine_budgets

RECORDINGS = Path(__file__).resolve().parents[2] / "tests" / "remote" / "recorded"
RECORDED_BUDGET = 18  # a check then asks about six rows at a time
FULL_BUDGET = 200_000  # buys as many random inputs as score a local copy. With fewer, a clone is a guess


def endpoints(arguments: argparse.Namespace) -> Iterator[tuple[str, str, str, str]]:
    """The server's name, a case, the server's URL and the model's path, while that server runs."""
    if arguments.mlserver:
        with running("on_mlserver.py", "/v2/health/ready", python=arguments.mlserver) as url:
            yield from (("mlserver", case, url, f"/v2/models/{case}") for case in arguments.cases)
    if arguments.kserve:
        with running("on_kserve.py", "/", python=arguments.kserve) as url:
            for case in arguments.cases:
                yield "kserve-v2", case, url, f"/v2/models/{case}"
                yield "kserve-v1", case, url, f"/v1/models/{case}:predict"
    if arguments.triton:
        with running("on_triton.py", "/v2/models/columns/ready", python=arguments.triton) as url:
            yield from (("triton", case, url, f"/v2/models/{case}") for case in arguments.cases)
    for case in arguments.cases if arguments.mlflow else ():
        with running("on_mlflow.py", "/ping", case) as url:
            yield "mlflow", case, url, "/invocations"


def record(server: str, case: str, url: str, path: str) -> None:
    with Relay(url) as relay:
        found = extractlab.check(
            url=relay.url + path, data=table(case), target=TARGET, max_queries=RECORDED_BUDGET
        )
    (RECORDINGS / f"{server}_{case}.json").write_text(
        json.dumps({"path": path, "exchanges": relay.exchanges}) + "\n"
    )
    print(server, case, found.outputs, found.accuracy, *found.notes, flush=True)


def prices(case: str, **target: object) -> dict[tuple[str, str], int | None]:
    report = extractlab.audit(data=table(case), target=TARGET, quick=True, workers=0, **target)
    return {(each["serving"], each["goal"]): each["queries"] for each in report.summary["prices"]}


def steps_apart(local: int | None, remote: int | None) -> float:
    """An attack that spends all that is left of a budget has a price between two steps."""
    if local is None or remote is None:
        return 0 if local == remote else math.inf
    low, high = sorted((local, remote))
    if low < high <= low * 2 ** (1 / STEPS_PER_DOUBLING):
        return 1
    return (low < high) + len(fine_budgets(low, high))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlserver", type=os.path.abspath, help="the Python of its environment")
    parser.add_argument("--kserve", type=os.path.abspath, help="the same")
    parser.add_argument("--triton", type=os.path.abspath, help="the same")
    parser.add_argument("--mlflow", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--max-queries", type=int, default=FULL_BUDGET)
    parser.add_argument("--record", action="store_true", help="only record a check of each")
    arguments, local, equal = parser.parse_args(), {}, True
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for server, case, url, path in endpoints(arguments):
            if arguments.record:
                record(server, case, url, path)
                continue
            local[case] = local.get(case) or prices(
                case, model=fitted(case), max_queries=arguments.max_queries
            )
            with Relay(url) as relay:
                out = Path(f"{server}-{case}")
                remote = prices(case, url=relay.url + path, max_queries=arguments.max_queries, out=out)
            counted = json.loads((out / "queries.json").read_text())["queries"]
            apart = {key: steps_apart(local[case][key], price) for key, price in remote.items()}
            far = [f"{' '.join(key)} {local[case][key]} and {remote[key]}" for key in apart if apart[key] > 1]
            equal &= counted == relay.rows and not far
            same = sum(not steps for steps in apart.values())
            print(
                f"| {server} | {case} | {counted:,} of {relay.rows:,} rows counted "
                f"| {len(apart) - len(far)} of {len(apart)} prices within a step, {same} equal "
                f"| {'; '.join(far)} |",
                flush=True,
            )
    sys.exit(not equal)


if __name__ == "__main__":
    main()
