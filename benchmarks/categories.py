"""The processor time of one served row, for a column of 50,000 categories against one of ten.

Each model is stored as a bundle and read back. The request goes through the server's own parsing and
answering, without HTTP, which would add the same time to both. A booster is given as its file holds it. A
scikit-learn encoder goes through its whole list in each call, so its own time is given beside the server's.
"""

import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median

import catboost
import lightgbm
import numpy as np
import pandas as pd
import torch
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from extractlab.defenses.bundle import Bundle, load_bundle, save_bundle
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.serve.model import ServedModel
from extractlab.serve.protocol import read_predict
from extractlab.workflows.opening import Sources, open_sources

SIZES, ROWS, REPEATS, TARGET = (10, 50_000), 100_000, 100, 1.2


def table(categories: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    shop = pd.Categorical([f"shop {k % categories}" for k in range(ROWS)])
    x = pd.DataFrame(rng.normal(size=(ROWS, 8))).add_prefix("x").assign(shop=shop)
    return x, (x.x0 + x.x1 * x.x2 > 0).to_numpy(int)


def pipeline(x: pd.DataFrame, y: np.ndarray) -> object:
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["shop"]), remainder="passthrough"
    )
    return make_pipeline(columns, LogisticRegression(max_iter=5)).fit(x, y)


MODELS: dict[str, Callable[[pd.DataFrame, np.ndarray], object]] = {
    "XGBoost": lambda x, y: xgboost.XGBClassifier(n_estimators=10, enable_categorical=True).fit(x, y),
    "LightGBM": lambda x, y: lightgbm.LGBMClassifier(n_estimators=10, verbose=-1).fit(x, y),
    "CatBoost": lambda x, y: catboost.CatBoostClassifier(10, verbose=0, allow_writing_files=False).fit(
        x, y, cat_features=["shop"]
    ),
    "scikit-learn": pipeline,
}


def milliseconds(call: Callable[[], object]) -> float:
    call()
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return 1000 * median(times)


def measure(name: str, categories: int) -> tuple[float, float, float]:
    """The time of a row with a known category, of one with a new category, and of the library's own call."""
    x, y = table(categories)
    model = MODELS[name](x, y)
    booster = model.get_booster() if name == "XGBoost" else getattr(model, "booster_", model)
    victim, data = open_sources(Sources(booster, (x, y)))
    with tempfile.TemporaryDirectory() as scratch:
        save_bundle(Bundle(victim, UNDEFENDED, None), Path(scratch, "bundle"), data.rows.x[:1000])
        served = ServedModel("m", load_bundle(Path(scratch, "bundle")))

    def ask(shop: str) -> float:
        body = json.dumps({"input": [x.iloc[0].to_dict() | {"shop": shop}]}).encode()
        return milliseconds(lambda: served.answer_and_read(read_predict(served, body, {}).rows, True))

    new = float("nan") if name == "XGBoost" else ask("a new shop")  # XGBoost refuses those
    return ask("shop 7"), new, milliseconds(lambda: model.predict_proba(x[:1]))


def main() -> int:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| Model | Known category, ms | Ratio | New category, ms | Ratio | The library's own, ms |")
    print("|---|---|---|---|---|---|")
    worst = 0.0
    for name in MODELS:
        (known, new, own), (big_known, big_new, big_own) = (measure(name, size) for size in SIZES)
        print(
            f"| {name} | {known:.2f} → {big_known:.2f} | {big_known / known:.2f} | {new:.2f} → {big_new:.2f} "
            f"| {big_new / new:.2f} | {own:.2f} → {big_own:.2f} |",
            flush=True,
        )
        growth = big_own - own if name == "scikit-learn" else 0
        worst = max(worst, (big_known - growth) / known)
    print(
        f"\nWithout the encoder's own time, the largest ratio is {worst:.2f}. The target is at most {TARGET}."
    )
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
