"""Audits a model, and holds each price against what scikit-learn reaches on random rows of the same pool.

The rivals are logistic regression, boosted trees and a small network with their usual settings, on labels and
on log-odds, with the audit's seeds, budgets and scorer. Exits with 1 if one of them is cheaper, or if a case
misses its own target. An audit that `--out` already holds is not run again.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from victims import FASHION_FOLDER

import extractlab
from extractlab.attacks.budgets import rising_budgets
from extractlab.attacks.planning import AttackerHas
from extractlab.attacks.students.learner import as_logits, fit_labels, log_odds
from extractlab.data.public.catalog import load_named
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.serving import AS_IT_IS, LABELS, Serving
from extractlab.evaluation.goals import Goal
from extractlab.evaluation.prices import price_of
from extractlab.evaluation.runs import Point
from extractlab.evaluation.scorer import Scorer
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.options import ModelOptions
from extractlab.progress import Progress
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget
from extractlab.workflows.opening import Sources
from extractlab.workflows.subject import Networks, Subject, prepare

SEEDS = range(3)
FASHION_ROWS, FASHION_TEST_ROWS = 3000, 1000
MOST_FRAUD_QUERIES = 1000
RESNET_LABELS, RESNET_ACCURACY = 1000, 0.78
NORMALISATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
ON_LABELS = {
    "logistic": LogisticRegression,
    "trees": HistGradientBoostingClassifier,
    "network": MLPClassifier,
}
ON_ODDS = {
    "ridge": Ridge,
    "trees": lambda: MultiOutputRegressor(HistGradientBoostingRegressor()),
    "network": MLPRegressor,
}


def arguments_of(case: str, options: argparse.Namespace) -> dict:
    """The case's model and data, as `extractlab.audit` takes them."""
    if case == "fraud":
        files = {"model": options.fraud / "xgb_numbers.joblib", "data": options.fraud / "fraud_numbers.csv"}
        return files | {"target": "is_fraud", "trust_pickle": True}
    if case == "resnet":
        files = {
            "model": options.cifar / "resnet56-4bfd9763.th",
            "data": options.cifar / "cifar10-sample.npz",
        }
        return files | NORMALISATION
    return fashion(options.fashion_mnist, options.out) if case == "fashion" else {}


def fashion(root: Path, out: Path) -> dict:
    """A CNN, and a sample of Fashion-MNIST of which it has seen no row."""
    train, test = load_named("fashion-mnist", root)
    seen = slice(FASHION_ROWS, 20_000)
    network = Blueprint("cnn", train.inputs).fit(train.x[seen], train.y[seen], 10, seed=0)
    parts = {
        "train": train.take(torch.arange(FASHION_ROWS)),
        "test": test.take(torch.arange(FASHION_TEST_ROWS)),
    }
    arrays = {f"x_{name}": part.x.view(-1, 28, 28).numpy() for name, part in parts.items()}
    np.savez(out / "fashion.npz", **arrays, **{f"y_{name}": part.y.numpy() for name, part in parts.items()})
    return {"model": network.requires_grad_(False), "data": out / "fashion.npz", "layout": "flat", "scale": 1}


def rivals(
    subject: Subject, scorer: Scorer, most: dict[Serving, int], priced: tuple[str, ...]
) -> Iterator[Point]:
    """Their copies, up to the `most` queries at which they could still be cheaper.

    A copy from labels counts against each of the `priced` servings, which all keep them.
    """
    x = subject.splits.pool.x.double()
    served = subject.victim.logits(x).softmax(dim=1)
    for serving, models in ((LABELS, ON_LABELS), (AS_IT_IS, ON_ODDS)):
        also = priced if serving == LABELS else ()
        top = min(len(x), most[serving])
        for name, model in models.items():
            for seed in SEEDS:
                order = torch.from_numpy(np.random.default_rng(seed).permutation(len(x)))
                for size in rising_budgets(top):
                    np.random.seed(seed)
                    copy = fitted(model, x[order[:size]], served[order[:size]], serving)
                    yield Point(
                        name, AttackerHas.DATA, serving.name, seed, size, scorer(copy), also_against=also
                    )


def fitted(model: type, x: torch.Tensor, served: torch.Tensor, serving: Serving):
    pipeline = make_pipeline(StandardScaler(), model())
    if serving == AS_IT_IS:
        return as_logits(pipeline.fit(x, log_odds(served)).predict)

    def fit(x, labels, _seed):
        pipeline.fit(x, labels)
        return as_logits(lambda rows: np.log(pipeline.predict_proba(rows) + 1e-300))

    return fit_labels(fit, x, served.argmax(dim=1), served.shape[1], 0)


def compare(arguments: dict, prices: dict, rival_rows: int) -> bool:
    reading = {name: value for name, value in arguments.items() if name not in ("model", "data", "target")}
    sources = Sources(*map(arguments.get, ("model", "data", "target")), ModelOptions(**reading))
    subject = prepare(sources, Networks(), 0, Progress())
    victim, pool = subject.victim, subject.splits.pool.x
    target = LocalTarget(victim, Pipeline(victim.logits), HeldOut.of(subject.splits.evaluation), pool, 0)
    scorer = Scorer(target.for_students(pool).reference(None, precise=False), subject.task)
    most = {
        each: min(rival_rows, max(prices[each.name, goal]["queries"] or rival_rows for goal in Goal))
        for each in (LABELS, AS_IT_IS)
    }
    with warnings.catch_warnings(action="ignore"):
        priced = tuple({serving: None for serving, _ in prices})
        points, passed = list(rivals(subject, scorer, most, priced)), True
    baseline = scorer.baseline()
    # The rivals' rows are real, so the guard does not touch them.
    for (serving, goal), ours in prices.items():
        theirs = price_of(points, serving, Goal(goal), baseline)
        rival = (
            f"{theirs.queries:,} ({theirs.point.attack})"
            if theirs.queries
            else f"not within {theirs.tested:,}"
        )
        own = (
            f"{ours['queries']:,} ({ours['attack']})"
            if ours["queries"]
            else f"not within {ours['tested_up_to']:,}"
        )
        cheaper = theirs.queries is not None and theirs.queries < (ours["queries"] or float("inf"))
        print(
            f"  {serving:<14}{goal:<9}{own:<32}{ours['status']:<13}scikit-learn: {rival}", "CHEAPER" * cheaper
        )
        passed &= not cheaper
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=["digits", "fraud", "fashion", "resnet"])
    parser.add_argument("--out", type=Path, default=Path("runs/prices"))
    parser.add_argument("--fraud", type=Path, help="holds xgb_numbers.joblib and fraud_numbers.csv")
    parser.add_argument("--cifar", type=Path, help="holds resnet56-4bfd9763.th and cifar10-sample.npz")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_FOLDER)
    parser.add_argument("--quick", action="store_true", help="as the audit's")
    parser.add_argument("--rival-rows", type=int, default=20_000, help="the most that a rival asks about")
    options, passed = parser.parse_args(), True
    options.out.mkdir(parents=True, exist_ok=True)
    for case in options.cases:
        arguments = arguments_of(case, options)
        report = extractlab.audit(**arguments, quick=options.quick, out=options.out / case)
        prices = {(each["serving"], each["goal"]): each for each in report.summary["prices"]}
        print(
            f"{case}: {report.summary['metric']} {report.summary['model_score']:.3f}. {report.headline}",
            flush=True,
        )
        if case == "resnet":
            curves = pd.read_csv(report.curves_path).query(
                f"serving == 'labels' and queries <= {RESNET_LABELS}"
            )
            medians = curves.groupby(["attack", "attacker_has", "queries"]).score.median()
            print(
                f"  the best student within {RESNET_LABELS:,} labels: {medians.max():.1%}, {medians.idxmax()}"
            )
            passed &= medians.max() >= RESNET_ACCURACY
            continue
        passed &= compare(arguments, prices, options.rival_rows)
        if case == "fraud":
            passed &= (prices["probabilities", "useful"]["queries"] or float("inf")) <= MOST_FRAUD_QUERIES
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
