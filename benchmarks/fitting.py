"""Extraction by weight fitting, from probabilities, through ADS-C and from labels. Exits with 1 on a miss.

Each round's copy is scored on 100,000 unseen random inputs, off the clock. The attacker has no rows, only
each feature's mean and spread, except where a case says so. A run uses one core.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import victims
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn

import extractlab
from extractlab.attacks.fitting.checkpoint import FIT_FILE, restore_fit
from extractlab.attacks.fitting.clean import SAME_GAP
from extractlab.attacks.fitting.extraction import run_fitting, run_label_fitting
from extractlab.attacks.fitting.from_labels import LabelFit
from extractlab.attacks.fitting.from_probabilities import ProbabilityFit
from extractlab.attacks.fitting.settings import LabelSettings, ProbabilitySettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.interface import Workspace
from extractlab.defenses.composition import DEFAULT_FLOOR, flip_thresholds
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.ads_clipped import AdsClipped
from extractlab.defenses.pipeline import ALL_SIGNALS, Pipeline
from extractlab.defenses.strengths import strength_grid
from extractlab.evaluation.metrics import predict
from extractlab.models.architectures.mlp import mlp
from extractlab.models.architectures.stages import Shape, shape_of
from extractlab.progress import Progress
from extractlab.rows.numbers import NUMBERS, moments
from extractlab.seeds import generator
from extractlab.targets.oracle import BudgetSpent, Oracle
from extractlab.workflows.opening import Sources
from extractlab.workflows.subject import Networks, build_penalty, prepare

RANDOM_ROWS, GOALS, ATTACKERS_DIGITS = 100_000, (0.998, 0.999, 0.9999), 3000


@dataclass(frozen=True)
class Target:
    budget: int
    on_random: float = 0.0
    on_rows: float = 0.0
    exact: bool = False  # with the victim's widths
    ends: bool = False  # as soon as it has `on_random`, since only that price is wanted
    floor: float = DEFAULT_FLOOR  # of any ADS-C


TARGETS = {
    "digits": Target(10_000, 0.999, exact=True),
    "digits-tanh": Target(10_000, 0.999, exact=True),
    "digits-gelu": Target(12_000, 0.999),
    "digits-float32": Target(8000, 0.999),
    "demo": Target(4000, 0.999),
    "demo-ads-c": Target(45_000, 0.9999),
    "demo-ads-clipped": Target(90_000),  # five times what a clone costs through ADS-C. It should fail
    "demo-labels": Target(80_000, 0.999),
    "cancer-ads-c": Target(20_000, 0.999, ends=True),
    "cancer-ads-c-metered": Target(30_000, 0.999, ends=True, floor=0.001),  # as low as an audit's
    "cancer-labels": Target(40_000, 0.999, ends=True),
    "digits-cnn-labels": Target(400_000, 0.999, ends=True),
    "mnist-fc": Target(40_000, 0.999, 0.995),
    "mnist-fc-digits": Target(40_000, 0.999, 0.995),
    "mnist-cnn": Target(200_000, on_rows=0.995),
}


@dataclass(frozen=True)
class Setting:
    network: Callable[[Tensor], Tensor]
    answer: Callable[[Tensor], Tensor]
    rows: Tensor  # real ones, which the attacker has not seen
    examples: Tensor | None = None
    granted: Shape | None = None


def setting_of(case: str, seed: int, mnist: Path) -> Setting:
    if case.startswith("mnist"):
        return mnist_setting(case, mnist)
    if case == "digits-cnn-labels":
        victim = (built := victims.build("digits-cnn", seed)).victim
        granted = shape_of(victim.network, victim.logits, victim.input_dim)
        return Setting(victim.logits, lambda x: victim.logits(x).argmax(dim=1), built.held_out, None, granted)
    if case.startswith("digits"):
        built = victims.build(case, seed)
        return Setting(built.victim.logits, lambda x: built.victim.logits(x).softmax(dim=1), built.held_out)
    sources = Sources(None, None)
    if case.startswith("cancer"):
        sources = Sources(victims.build("cancer", seed).victim.network, load_breast_cancer(return_X_y=True))
    subject = prepare(sources, Networks(), seed, Progress())
    pipeline, pool = Pipeline(subject.victim.logits), subject.splits.pool.x
    if "-ads-" in case:
        pipeline = replace(pipeline, penalty=build_penalty(subject, seed).penalty, secret=b"benchmark")
        signals = pipeline.signals(pool, ALL_SIGNALS)
        strongest = strength_grid(flip_thresholds(signals.logits, signals.require("penalty")), ())[-1]
        kind = AdsClipped if case == "demo-ads-clipped" else AdsC
        pipeline = pipeline.behind(kind(strength=strongest, floor=TARGETS[case].floor))

    def answer(x: Tensor) -> Tensor:
        served = pipeline.serve(x).probabilities
        if case != "demo-ads-clipped":
            return served
        # This attacker knows the defense and its floor, and learns only from the entries that are not
        # clipped.
        behind = served.log().amax(dim=1, keepdim=True) - served.log()
        return served.masked_fill((behind - DEFAULT_FLOOR).abs() < SAME_GAP, 0)

    centre, spread = moments(pool)
    examples = torch.stack([centre - spread, centre + spread])
    return Setting(subject.victim.logits, answer, subject.splits.evaluation.x, examples)


def mnist_setting(case: str, folder: Path) -> Setting:
    """Except in `mnist-fc`, the attacker has unlabelled digits. A CNN's architecture is granted."""
    x = torch.from_numpy(np.load(folder / "mnist-sample.npz")["x"]).flatten(1).double() / 255
    x, name, network = (
        x[torch.randperm(len(x), generator=generator(0, "digits"))],
        "fc_3layer",
        mlp((784, 128, 64, 10)),
    )
    if case == "mnist-cnn":
        front = (
            nn.Unflatten(1, (1, 28, 28)),
            nn.Conv2d(1, 8, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(8, 16, 4, 2, 1),
            nn.ReLU(),
        )
        name, network = "cnn_small", nn.Sequential(*front, nn.Flatten(), *mlp((784, 256, 10)))
    stored = torch.load(folder / f"mnist_{name}.pth", weights_only=True, map_location="cpu")
    network.requires_grad_(False).load_state_dict(
        dict(zip(network.state_dict(), stored.values(), strict=True))
    )

    def logits(rows: Tensor) -> Tensor:
        return network(rows.float()).double()

    setting = Setting(logits, lambda rows: logits(rows).softmax(dim=1), x)
    if case == "mnist-fc":
        return setting
    if case == "mnist-fc-digits":
        return replace(setting, rows=x[ATTACKERS_DIGITS:], examples=x[:ATTACKERS_DIGITS])
    return replace(
        setting,
        rows=x[ATTACKERS_DIGITS:],
        examples=x[:ATTACKERS_DIGITS],
        granted=shape_of(network, logits, 784),
    )


def run(case: str, seed: int, mnist: Path) -> bool:
    torch.set_num_threads(1)
    target, setting = TARGETS[case], setting_of(case, seed, mnist)
    dim, granted = setting.rows.shape[1], setting.granted
    x = NUMBERS.sample(RANDOM_ROWS, dim, setting.examples, generator(seed, "scoring")).float()
    truth, reached, scoring = predict(setting.network, x), {}, 0.0

    def agreement(model: nn.Module) -> float:
        return float((predict(model, x) == truth).double().mean())

    def on_real_rows(model: nn.Module) -> float:
        return float((predict(model, setting.rows) == predict(setting.network, setting.rows)).double().mean())

    def answer(rows: np.ndarray) -> Tensor:
        return setting.answer(torch.from_numpy(rows))

    def score_round(summary: str) -> None:
        nonlocal scoring
        now, fit = time.process_time(), label_fit
        if not case.endswith("labels"):
            fit = ProbabilityFit(setting.answer, space, seed, ProbabilitySettings(), Workspace())
        restore_fit(folder / FIT_FILE, fit)
        if dim > 100:  # these are slow to fit, and to score on random inputs
            print(f"  {case}: {summary}; real rows {on_real_rows(fit.copy()):.2%}", flush=True)
        elif not granted or fit.asked > target.budget / 5:
            rate = agreement(fit.copy().float() if granted else fit.copy())
            reached.update(
                {
                    goal: (fit.asked, now - started - scoring)
                    for goal in GOALS
                    if goal <= rate and goal not in reached
                }
            )
        scoring += time.process_time() - now
        if target.ends and target.on_random in reached:
            raise BudgetSpent

    space, started = (
        InputSpace.around(dim, setting.examples, None, granted and granted.image),
        time.process_time(),
    )
    label_fit = LabelFit(Oracle(answer).labels, 0, space, seed, LabelSettings(), "cpu")
    with tempfile.TemporaryDirectory() as name:
        workspace = Workspace(folder=(folder := Path(name)), progress=score_round)
        if case == "demo-labels":
            found = extractlab.extract(
                answer, dim, seed=seed, max_queries=target.budget, inputs=setting.examples
            )
        else:
            attack = run_label_fitting if case.endswith("labels") else run_fitting
            found = attack(Oracle(answer, target.budget), space, seed, workspace, granted)
    seconds, on_random = time.process_time() - started - scoring, agreement(found.model)
    on_rows = on_real_rows(found.model)
    passed = on_random >= target.on_random and on_rows >= target.on_rows
    passed &= not target.exact or (found.status, found.widths) == ("exact", victims.CASES[case].widths[1:-1])
    steps = "".join(
        f"; {goal:.2%} at {queries:,} ({took:.0f} s)" for goal, (queries, took) in reached.items()
    )
    if case == "demo" and 0.999 in reached:
        started = time.process_time()
        extractlab.extract(
            lambda rows: setting.network(torch.from_numpy(rows)).argmax(dim=1),
            dim,
            seed=seed,
            inputs=setting.examples,
        )
        ratio = reached[0.999][1] / (time.process_time() - started)
        steps, passed = (
            f"{steps}; 99.9% took {ratio:.2f} times the label-only extraction",
            passed and ratio <= 1,
        )
    print(
        f"{case} {seed}: {found.status}, {found.queries:,} queries, {seconds:.0f} s, widths {found.widths}, "
        f"random inputs {on_random:.3%}, real rows {on_rows:.2%}{steps}{'' if passed else '  MISSED'}",
        flush=True,
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=TARGETS, default=[each for each in TARGETS if "mnist" not in each]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--mnist", type=Path, default=Path(), help="holds mnist-sample.npz and the two models"
    )
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        runs = [pool.submit(run, *each, options.mnist) for each in product(options.cases, options.seeds)]
    raise SystemExit(not all(each.result() for each in runs))


if __name__ == "__main__":
    main()
