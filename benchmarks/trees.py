"""How many queries it takes to recover tree ensembles from their scores.

    python benchmarks/trees.py [VICTIM ...] [--census adult.csv] [--seeds 3] [--coarse STEP] [--student]

Each victim is trained here. The attacker has 6,000 unlabelled rows, and its copies are scored on 26,000
others. Agreement is on the decisions at a threshold of 0.2, averaged over the classes. The census victims
need the UCI Adult table as a CSV file, with the class in its last column.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import catboost
import lightgbm
import numpy as np
import pandas as pd
import torch
import xgboost
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from extractlab.attacks.budgets import fine_budgets
from extractlab.attacks.interface import Attack, Knowledge, Workspace
from extractlab.attacks.students.trees import TreesOdds
from extractlab.attacks.trees.attack import TreeSolving
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.registry import make_defense
from extractlab.evaluation.goals import ClassAgreement
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.targets.oracle import Oracle
from extractlab.workflows.opening import Sources, open_sources

TRAINING_ROWS, OWN_ROWS, UNSEEN_ROWS, RANDOM_ROWS = 20_000, 6000, 26_000, 20_000
CLOSE = 0.001  # in log-odds
GOALS = ("98%", "99%", "99.9%", "Random rows")
Data = tuple[pd.DataFrame, np.ndarray]


def fraud(_: Path | None) -> Data:
    """Made-up payments: six columns of numbers, two of them with missing values, and three of categories."""
    r, n = np.random.default_rng(0), TRAINING_ROWS + OWN_ROWS + UNSEEN_ROWS
    merchants = ["grocery", "travel", "electronics", "gaming", "fuel", "crypto"]
    x = pd.DataFrame(
        {
            "amount": r.lognormal(3.5, 1.3, n).round(2),
            "hour": r.integers(0, 24, n),
            "account_age": r.integers(1, 3000, n),
            "tx_24h": r.poisson(2, n),
            "dist_km": r.exponential(40, n).round(1),
            "income": r.lognormal(10.6, 0.5, n).round(),
            "merchant": r.choice(merchants, n, p=[0.4, 0.1, 0.15, 0.1, 0.2, 0.05]),
            "country": r.choice(["US", "GB", "DE", "BR", "NG"], n, p=[0.5, 0.2, 0.15, 0.1, 0.05]),
            "channel": r.choice(["pos", "web", "app"], n),
        }
    )
    risk = 0.8 * (np.log(x.amount) - 3.5) + 1.5 * (x.hour < 5) + 1.8 * (x.account_age < 200)
    risk += 0.35 * x.tx_24h + 0.012 * x.dist_km + 2 * (x.merchant == "crypto") + (x.country == "BR")
    risk += 1.2 * ((x.merchant == "electronics") & (x.channel == "web"))
    y = (r.random(n) < 1 / (1 + np.exp(10.3 - 1.6 * risk))).to_numpy(int)
    x.loc[r.random(n) < 0.08, "income"] = np.nan
    x.loc[r.random(n) < 0.03, "dist_km"] = np.nan
    return x, y


def census(path: Path | None) -> Data:
    assert path is not None
    x = pd.read_csv(path, skipinitialspace=True).sample(frac=1, random_state=0, ignore_index=True)
    return x.iloc[:, :-1], x.iloc[:, -1].factorize(sort=True)[0]


def census_hours(path: Path | None) -> Data:
    """Three classes: whether a person works under 40 hours a week, 40, or more."""
    x, _ = census(path)
    return x.drop(columns="hours-per-week"), np.sign(x["hours-per-week"].to_numpy() - 40) + 1


def wide(_: Path | None) -> Data:
    r = np.random.default_rng(0)
    x = r.normal(size=(TRAINING_ROWS + OWN_ROWS + UNSEEN_ROWS, 50))
    risk = x @ (2 / np.arange(1, 51)) + x[:, 0] * x[:, 1] + np.abs(x[:, 2]) - 3
    return pd.DataFrame(x).add_prefix("x"), (risk + r.logistic(size=len(x)) > 0).astype(int)


def encoded(model: Any) -> Any:
    categories = (
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        make_column_selector(dtype_include="category"),
    )
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    return make_pipeline(make_column_transformer(categories, remainder=numbers), model)


def xgb(trees: int, depth: int) -> Callable[[list[str]], Any]:
    return lambda _: xgboost.XGBClassifier(n_estimators=trees, max_depth=depth, enable_categorical=True)


def lgb(trees: int) -> Callable[[list[str]], Any]:
    return lambda _: lightgbm.LGBMClassifier(n_estimators=trees, verbose=-1)


def forest(trees: int, depth: int | None) -> Callable[[list[str]], Any]:
    return lambda _: encoded(RandomForestClassifier(trees, max_depth=depth, random_state=0))


def cat(categories: list[str]) -> Any:
    return catboost.CatBoostClassifier(
        100, depth=4, cat_features=categories, verbose=0, allow_writing_files=False
    )


@dataclass(frozen=True)
class Case:
    data: Callable[[Path | None], Data]
    model: Callable[[list[str]], Any]  # from the names of the columns of categories
    most: int  # queries
    threshold: float = 0.2


CASES = {
    "fraud-xgboost": Case(fraud, xgb(80, 4), 82_000),
    "fraud-lightgbm": Case(fraud, lgb(80), 250_000),
    "fraud-pipeline": Case(
        fraud, lambda _: encoded(HistGradientBoostingClassifier(max_iter=80, random_state=0)), 250_000
    ),
    "census-xgboost": Case(census, xgb(100, 4), 250_000),
    "census-lightgbm": Case(census, lgb(100), 250_000, threshold=0.3),
    "census-catboost": Case(census, cat, 82_000),
    "census-forest": Case(census, forest(50, 6), 82_000),
    "census-deep-forest": Case(census, forest(100, None), 82_000),
    "census-three-classes": Case(census_hours, xgb(50, 4), 250_000),
    "wide-xgboost": Case(wide, xgb(500, 6), 82_000),
}


class Bench:
    """A trained victim, an attacker's knowledge, and the rows that score its copies."""

    def __init__(self, case: Case, path: Path | None, coarse: float | None) -> None:
        x, y = case.data(path)
        categories = [name for name in x if x[name].dtype.kind not in "if"]
        x = x.astype(dict.fromkeys(categories, "category"))
        model = case.model(categories).fit(x[:TRAINING_ROWS], y[:TRAINING_ROWS])
        victim, _ = open_sources(Sources(model, (x, y)))
        rows = torch.tensor(
            np.stack([x[name].cat.codes if name in categories else x[name] for name in x], 1).astype(float)
        )
        self.case, self.logits = case, victim.logits
        self.pipeline = (
            Pipeline(victim.logits, make_defense("coarse", coarse)) if coarse else Pipeline(victim.logits)
        )
        self.knowledge = Knowledge.of_rows(
            rows[-OWN_ROWS:], len(set(y)), student=Blueprint(inputs=victim.inputs)
        )
        self.unseen = rows[-OWN_ROWS - UNSEEN_ROWS : -OWN_ROWS]
        self.random = self.knowledge.sample(RANDOM_ROWS, torch.Generator().manual_seed(0))
        self.truth = self.logits(self.unseen), self.logits(self.random)
        if coarse:
            held_out, labels = rows[TRAINING_ROWS:], y[TRAINING_ROWS:]
            before, after = self.logits(held_out).softmax(dim=1), self.answer(held_out.numpy())
            print(f"AUC {roc_auc_score(labels, before[:, 1]):.5f} → {roc_auc_score(labels, after[:, 1]):.5f}")

    def answer(self, rows: np.ndarray) -> torch.Tensor:
        return self.pipeline.serve(torch.from_numpy(rows)).probabilities

    def agreement(self, copied: torch.Tensor, truth: torch.Tensor) -> float:
        def decisions(logits: torch.Tensor) -> torch.Tensor:
            return (
                (logits.softmax(dim=1)[:, 1] > self.case.threshold).long()
                if logits.shape[1] == 2
                else logits.argmax(dim=1)
            )

        return ClassAgreement.of(decisions(copied), decisions(truth)).rate

    def curve(
        self, attack: Attack, knowledge: Knowledge, budgets: list[int]
    ) -> Iterator[tuple[int, float, float, float, float]]:
        """Queries, the attack's seconds, agreement on real and random rows, and the share that is close."""
        seconds = 0.0

        def timed(rows: np.ndarray) -> torch.Tensor:
            nonlocal seconds
            start, served = time.process_time(), self.answer(rows)
            seconds -= time.process_time() - start
            return served

        oracle = Oracle(timed)
        copies = attack.run(oracle, knowledge, budgets, Workspace())
        for oracle.max_queries in budgets:
            start, snapshot = time.process_time(), next(copies)
            seconds += time.process_time() - start
            real, random = snapshot.model(self.unseen), snapshot.model(self.random)
            errors = (random - self.truth[1]).double()
            close = float((errors.amax(dim=1) - errors.amin(dim=1) < CLOSE).double().mean())
            yield (
                oracle.queries,
                seconds,
                self.agreement(real, self.truth[0]),
                self.agreement(random, self.truth[1]),
                close,
            )
            if snapshot.stalled:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("victims", nargs="*", metavar="VICTIM", help=", ".join(CASES))
    parser.add_argument("--census", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--most", type=int, help="queries, in place of each victim's own budget")
    parser.add_argument("--coarse", type=float, help="serve the log-odds in steps of this size")
    parser.add_argument("--no-rows", action="store_true", help="give the attacker no rows")
    parser.add_argument("--student", action="store_true", help="run boosted trees on probabilities instead")
    parser.add_argument("--curve", action="store_true", help="print every budget")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(
        f"| Victim | Seed | {' | '.join(GOALS)} | Last queries | Real rows | Random rows | Close | Seconds |"
    )
    print("|---" * (len(GOALS) + 7) + "|")
    for name in options.victims or [each for each in CASES if options.census or "census" not in each]:
        bench = Bench(CASES[name], options.census, options.coarse)
        most = min(options.most or bench.case.most, OWN_ROWS if options.student else 2**31)
        budgets = [each for each in (640, 1280, 2560, 5120, *fine_budgets(8000, most)) if each < most] + [
            most
        ]
        knowledge = bench.knowledge.without_rows() if options.no_rows else bench.knowledge
        for seed in range(options.seeds):
            prices: dict[str, str] = {}
            attack = TreesOdds() if options.student else TreeSolving()
            for queries, seconds, real, random, close in bench.curve(
                attack, replace(knowledge, seed=seed), budgets
            ):
                reached = (real >= 0.98, real >= 0.99, real >= 0.999, min(random, close) >= 0.999)
                prices = {
                    goal: f"{queries:,}" for goal, is_there in zip(GOALS, reached, strict=True) if is_there
                } | prices
                last = f"{queries:,} | {real:.2%} | {random:.2%} | {close:.2%} | {seconds:.0f}"
                if options.curve:
                    print(last, flush=True)
                if len(prices) == len(GOALS):
                    break
            print(
                f"| {name} | {seed} | {' | '.join(prices.get(each, '') for each in GOALS)} | {last} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
