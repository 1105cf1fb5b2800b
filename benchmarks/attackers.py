"""Prints the accuracy of each distilling attacker on digits under strong defenses: the mean over seeds."""

import argparse
import statistics

import torch

from extractlab.attacks.interface import Attack, Knowledge
from extractlab.attacks.students.denoiser import Denoiser
from extractlab.attacks.students.hard import Hard
from extractlab.attacks.students.sharpen import Sharpen
from extractlab.attacks.students.smoothing import Smoothing
from extractlab.attacks.students.soft import Soft
from extractlab.data.public.catalog import load_named
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.registry import make_defense
from extractlab.evaluation.experiment import evaluate
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.training import Recipe
from extractlab.models.victim import Victim
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget

DEFENSES = {
    "None": UNDEFENDED,
    "ADS-C, λ = 30": make_defense("ads-c", 30.0),
    "ADS-C, λ = 30, q = 0.6": make_defense("ads-c", 30.0, enforcement=0.6),
    "Reverse Sigmoid, β = 1": make_defense("reverse-sigmoid", 1.0),
}
# Each with its queries per row
ATTACKS = [(Soft(), 1), (Hard(), 1), (Sharpen(), 1), (Smoothing(), 1), (Denoiser(), 1), (Smoothing(), 8)]
STUDENT = Blueprint(recipe=Recipe(epochs=30))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    train, test = load_named("digits")
    victim = Victim(Blueprint("mlp-wide").fit(train.x, train.y, 10, seed=0), "victim")
    held = len(train) // 10
    proxy = STUDENT.fit(train.x[held:], train.y[held:], 10, seed=1, dtype=torch.float64)
    penalty = calibrate(proxy, train.x[:held], victim.logits(train.x[:held])).penalty
    pipeline = Pipeline(victim.logits, UNDEFENDED, penalty, b"a benchmark's secret")
    target = LocalTarget(victim, pipeline, HeldOut.of(test), train.x, seed=0).for_students(train.x)

    def accuracy(logits: torch.Tensor) -> float:
        return 100 * float((logits.argmax(dim=1) == test.y).double().mean())

    def student(attack: Attack, asks: int, defense: Defense, seed: int) -> float:
        knowledge = Knowledge.of_rows(train.x, 10, seed=seed, student=STUDENT)
        (copy,) = evaluate(target.behind(defense), attack, knowledge, [asks * len(train)])
        return 100 * copy.result.number("student_accuracy")

    print(f"The victim scores {accuracy(victim.logits(test.x)):.1f}%.\n")
    print("| Defense |", " | ".join(f"{attack.name} ×{asks}" for attack, asks in ATTACKS), "|")
    print("|---" * (len(ATTACKS) + 1) + "|")
    for title, defense in DEFENSES.items():
        scores = ([student(*attack, defense, seed) for seed in seeds] for attack in ATTACKS)
        print(f"| {title} |", " | ".join(f"{statistics.mean(each):.1f}" for each in scores), "|", flush=True)


if __name__ == "__main__":
    main()
