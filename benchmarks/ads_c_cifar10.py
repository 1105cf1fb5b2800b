"""The ADS-C paper's CIFAR-10 headline: a student of the served probabilities, undefended and at λ = 3.

It takes a sweep's steps with the recipes in tune/parts/, but needs neither Ray nor MLflow. The networks and
the results stay in `--out`, and a later run with the same options goes on from there.
"""

import argparse
import json
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean

import torch
import yaml
from torch import nn

from extractlab.attacks.interface import Knowledge, Workspace
from extractlab.attacks.students.hard import Hard
from extractlab.attacks.students.soft import Soft
from extractlab.data.dataset import Dataset
from extractlab.data.loading import load_data
from extractlab.defenses.diagnosis import diagnose
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.pipeline import ALL_SIGNALS, Pipeline
from extractlab.evaluation.experiment import evaluate
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.inference import outputs
from extractlab.models.storage.networks import load_network, save_network
from extractlab.models.training import Recipe, best_device
from extractlab.models.victim import Victim
from extractlab.seeds import derive_seed, generator
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget

PARTS = Path(__file__).resolve().parents[1] / "tune" / "parts"
PAPER = yaml.safe_load((PARTS / "paper.yaml").read_text()) | yaml.safe_load(
    (PARTS / "cifar10.yaml").read_text()
)
SETUP_SEED, CLASSES = PAPER["setup_seed"], 10
# ADS-C changes no label, so the student of labels is the same with it and without.
TRIALS = ((Soft(), UNDEFENDED), (Soft(), AdsC(strength=3.0)), (Hard(), AdsC(strength=3.0)))


def blueprint(role: str, rows: Dataset, options: argparse.Namespace) -> Blueprint:
    recipe = Recipe(**PAPER[role]["recipe"])
    epochs = getattr(options, f"{role}_epochs") or recipe.epochs
    return Blueprint(PAPER[role]["architecture"], rows.inputs, replace(recipe, epochs=epochs))


def trained(role: str, rows: Dataset, test: Dataset, options: argparse.Namespace) -> nn.Module:
    """The teacher or the proxy on the device, trained on the true labels unless `--out` holds it."""
    path, plan = options.out / f"{role}.safetensors", blueprint(role, rows, options)
    started = time.perf_counter()

    def progress(epoch: int, epochs: int, loss: float) -> None:
        if epoch % 10 == 0 or epoch == epochs:
            seconds = time.perf_counter() - started
            print(f"The {role}: epoch {epoch} of {epochs}, loss {loss:.3f}, {seconds:.0f} s", flush=True)

    if not path.exists():
        seed = derive_seed(SETUP_SEED, role)
        network = plan.fit(rows.x, rows.y, CLASSES, seed, device=options.device, progress=progress)
        save_network(network, path, plan.stored_name)
    network = load_network(path).to(options.device)
    accuracy = (outputs(network, test.x).argmax(dim=1) == test.y).double().mean()
    print(f"The {role} scores {accuracy:.2%}.", flush=True)
    return network


def defended_teacher(train: Dataset, test: Dataset, options: argparse.Namespace) -> LocalTarget:
    """The teacher with its penalty, and with the signals of every query already computed."""
    held = round(PAPER["holdout"] * len(train))
    holdout, rest = train.x[:held], train.take(torch.arange(held, len(train)))
    teacher = Victim(trained("teacher", train, test, options).cpu(), "teacher", takes_gpu=True)
    calibration = calibrate(trained("proxy", rest, test, options), holdout, teacher.logits(holdout))
    pipeline = Pipeline(teacher.logits, penalty=calibration.penalty.for_workers())
    target = LocalTarget(teacher, pipeline, HeldOut.of(test), train.x, SETUP_SEED).for_students(train.x)
    diagnosis = diagnose(target.pipeline.signals(test.x, ALL_SIGNALS), test.y)
    record = {"diagnosis": diagnosis.to_json(), "calibration": calibration.to_json()}
    (options.out / "diagnosis.json").write_text(json.dumps(record))
    print(
        f"ε is {calibration.penalty.epsilon:.1e}, with a relative error of {calibration.relative_error:.1e}. "
        f"‖g‖ is {calibration.gradient_norm:.2f}.",
        flush=True,
    )
    return target


def summary(results: list[dict]) -> str:
    lines = [
        "| Attack | Defense | Accuracy: mean | By seed | Agreement | Served accuracy | Labels changed |",
        "|---|---|---|---|---|---|---|",
    ]
    for attack, defense in TRIALS:
        own = [each for each in results if (each["attack"], each["defense"]) == (attack.name, defense.name)]
        cells = (
            attack.name,
            defense.name,
            f"{mean(each['student_accuracy'] for each in own):.2%}",
            ", ".join(f"{each['student_accuracy']:.2%}" for each in own),
            f"{mean(each['agreement'] for each in own):.2%}",
            f"{mean(each['served_accuracy'] for each in own):.2%}",
            str(max(each["labels_changed"] for each in own)),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10's folder, or one with train/CLASS/ and test/CLASS/ pictures")
    parser.add_argument("--out", type=Path, default=Path("runs/ads-c-cifar10"))
    parser.add_argument("--device", default=best_device())
    parser.add_argument("--seeds", nargs="+", type=int, default=PAPER["seeds"])
    parser.add_argument("--rows", type=int, help="of training and of test rows, for a smoke test")
    for role in ("teacher", "proxy", "student"):
        parser.add_argument(f"--{role}-epochs", type=int, help="in place of the paper's")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    train, test = (
        part.take(torch.randperm(len(part), generator=generator(SETUP_SEED, purpose))[: options.rows])
        for part, purpose in zip(load_data(options.data).parts, ("training rows", "test rows"), strict=True)
    )
    target, student = defended_teacher(train, test, options), blueprint("student", train, options)
    path, workspace = options.out / "results.jsonl", Workspace(device=options.device)
    results = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    finished = {(each["attack"], each["defense"], each["seed"]) for each in results}
    for seed in options.seeds:
        knowledge = Knowledge.of_rows(train.x, CLASSES, student=student, seed=seed)
        for attack, defense in TRIALS:
            if (attack.name, defense.name, seed) in finished:
                continue
            (copy,) = evaluate(target.behind(defense), attack, knowledge, [len(train)], workspace)
            results.append(asdict(copy.result))
            with path.open("a") as file:
                print(json.dumps(results[-1]), file=file)
            accuracy, seconds = copy.result.student_accuracy, copy.result.seconds
            print(f"{attack.name}, {defense.name}, seed {seed}: {accuracy:.2%}, {seconds:.0f} s", flush=True)
    print(summary(results))


if __name__ == "__main__":
    main()
