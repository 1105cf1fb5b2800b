"""Makes b8b2644.tar.xz: an audit, two bundles of trees, keys and a ledger, as commit b8b2644 stores them.

The archive stands for files that users already have, so only that commit's code may make it:

    mkdir /tmp/b8b2644 && git archive b8b2644 | tar -x -C /tmp/b8b2644
    PYTHONPATH=/tmp/b8b2644 python tests/release/make_b8b2644.py /tmp/scratch
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import lightgbm
import numpy as np
import pandas as pd
import xgboost

ARCHIVE = Path(__file__).resolve().with_name("b8b2644.tar.xz")
LEFT_OUT = ("mlflow.db", "mlruns", "tune", "share", ".lock")
DATA, KNOWN = (f"--data {name}.csv --target churned" for name in ("rows", "known"))
COMMANDS = {
    "audit": f"audit --model lightgbm.txt {DATA} --quick --out audit",
    "lightgbm": f"defend --model lightgbm.txt {DATA} --defense ads-c --out bundles/lightgbm",
    "xgboost": f"defend --model xgboost.json {KNOWN} --labels-only --out bundles/xgboost",
}


def command(line):
    return [sys.executable, "-m", "extractlab", *line.split()]


def run(line):
    return subprocess.run(command(line), check=True, stdout=subprocess.PIPE, text=True).stdout


def make_models():
    """Two models of one table. Only rows.csv has the plan "only-in-the-data"."""
    rng, count = np.random.default_rng(0), 1000
    x = pd.DataFrame(
        {
            "spend": rng.normal(size=count).round(2),
            "plan": pd.Categorical(rng.choice(["basic", "family", "premium"], count)),
            "calls": rng.poisson(3, count),
        }
    )
    y = (x.spend + (x.plan == "basic") - 0.3 * x.calls + 0.5 + 0.3 * rng.normal(size=count) > 0).astype(int)
    x.loc[::17, "spend"] = np.nan
    lightgbm.LGBMClassifier(n_estimators=12, num_leaves=6, verbose=-1).fit(
        x[:600], y[:600]
    ).booster_.save_model("lightgbm.txt")
    xgboost.XGBClassifier(n_estimators=8, max_depth=3, enable_categorical=True).fit(
        x[:600], y[:600]
    ).save_model("xgboost.json")
    rows = x.astype({"plan": str}).assign(churned=y)[600:]
    rows.to_csv("known.csv", index=False)
    rows.loc[::40, "plan"] = "only-in-the-data"
    rows.to_csv("rows.csv", index=False)


def served(bundle, data, keys, flags=""):
    """The answer to the first rows, for which alice pays. With a guard, mallory gets suspended."""
    rows = json.loads(pd.read_csv(data).drop(columns="churned")[:45].to_json(orient="records"))
    line = f"serve bundles/{bundle} --port 0 --keys keys.txt {flags}"
    with subprocess.Popen(command(line), stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"{server.stdout.readline().split()[-1].rstrip('/')}/predict"

            def ask(name, rows):
                return httpx.post(url, json={"input": rows}, headers={"X-API-Key": keys[name]}, timeout=60)

            if flags:
                assert ask("mallory", [{"spend": 99, "plan": "basic", "calls": 999}] * 200).status_code == 403
            return {"input": rows, "answer": ask("alice", rows).raise_for_status().json()}
        finally:
            server.terminate()


def main(scratch):
    scratch.mkdir()
    os.chdir(scratch)
    os.environ["XDG_DATA_HOME"] = str(scratch / "share")
    make_models()
    for line in COMMANDS.values():
        run(line)
    budgets = {
        "alice": "--budget 100",
        "mallory": "--budget 9000 --per month",
        "gone": "--budget 5",
        "ops": "--operator",
    }
    keys = {name: run(f"keys add {name} {flags}").strip() for name, flags in budgets.items()}
    run("keys revoke gone")
    answers = {
        "lightgbm": served("lightgbm", "rows.csv", keys, "--guard suspend --suspend-unlike"),
        "xgboost": served("xgboost", "known.csv", keys),
    }
    Path("recorded.json").write_text(json.dumps({"commands": COMMANDS, "keys": keys, "served": answers}))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(Path().rglob("*")):
            if path.is_file() and not any(part.endswith(LEFT_OUT) for part in path.parts):
                archive.add(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
