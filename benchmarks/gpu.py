"""Runs each attack, defense and kind of training on a GPU and on the CPU, and compares results and times.

It needs neither Ray nor MLflow, nor any file. From a checkout: `PYTHONPATH=. python benchmarks/gpu.py`.
The exit status is 1 if a check fails.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.extraction import run_extraction
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.interface import Attack, Family, Knowledge, Workspace
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses.interface import Defense
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.registry import DEFENSES
from extractlab.evaluation.evaluate import evaluate
from extractlab.evaluation.metrics import predict
from extractlab.executor import InProcessExecutor
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.architectures.synthetic import balanced
from extractlab.models.image import Image
from extractlab.models.inference import outputs
from extractlab.models.training import Recipe, best_device
from extractlab.models.victim import Victim
from extractlab.seeds import generator
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget
from extractlab.targets.oracle import Oracle, TensorLabels

MOST_SECONDS = 480  # after which no further check starts, so that the whole ends within ten minutes
IMAGE = Image(3, 16, 16)


@dataclass(frozen=True)
class Size:
    """How large the checks are."""

    rows: int = 4096
    epochs: int = 5
    queries: int = 2000  # of an attack
    narrow: tuple[int, ...] = (32, 32, 32, 10)  # the victims of the label-only attack
    wide: tuple[int, ...] = (256, 64, 32, 10)
    architectures: tuple[str, ...] = ("mlp", "cnn", "resnet20")


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[str], Tensor]  # on a device, to figures on the CPU
    tolerance: float  # of the largest difference between the two devices' figures


def rows(count: int, dim: int, purpose: str = "rows") -> Tensor:
    return torch.randn(count, dim, generator=generator(0, purpose), dtype=torch.float64)


def victim_of(*widths: int) -> Victim:
    return Victim(balanced(widths, 0), "victim")


def defended(defense: Defense, size: Size, device: str) -> Tensor:
    """The served probabilities, with the penalty calibrated on the device too."""
    victim, x = victim_of(16, 16, 5), rows(size.rows, 16).to(device)
    penalty = calibrate(balanced((16, 24, 5), 1).to(device), x, victim.logits(x), 1e-4).penalty
    return Pipeline(victim.logits, defense, penalty, b"secret").serve(x).probabilities.cpu()


def trained(architecture: str, size: Size, device: str) -> Tensor:
    """The accuracy on new pictures of three noisy patterns."""
    y = torch.arange(2 * size.rows) % 3
    patterns = rows(3, IMAGE.size, "patterns") + torch.arange(3)[:, None]
    x = (patterns[y] + rows(len(y), IMAGE.size)).float()
    recipe = Recipe(epochs=size.epochs, learning_rate=0.02, crop_padding=1, flip=True)
    network = Blueprint(architecture, IMAGE, recipe).fit(x[::2], y[::2], 3, 0, device=device)
    return (outputs(network, x[1::2]).argmax(1) == y[1::2]).double().mean()


def attacked(attack: Attack, size: Size, device: str) -> Tensor:
    """The copy's agreement on held-out rows."""
    victim, (x, held_out) = victim_of(8, 6, 3), rows(2 * size.queries, 8).chunk(2)
    target = LocalTarget(victim, Pipeline(victim.logits), HeldOut(held_out, victim.labels(held_out)), x, 0)
    student = Blueprint(recipe=Recipe(epochs=4 * size.epochs))
    knowledge = Knowledge.of_rows(x, 3, student=student, backbone=torch.asinh)
    (copy,) = evaluate(target.for_students(x), attack, knowledge, [size.queries], Workspace(device=device))
    return torch.tensor(copy.result.agreement)


@torch.no_grad()
def extracted(widths: tuple[int, ...], settings: CryptanalysisSettings, device: str) -> Tensor:
    """The label-only copy's agreement on random inputs. The victim runs on the device too."""
    victim, x = victim_of(*widths), rows(20_000, widths[0])
    oracle, frame = Oracle(TensorLabels(victim.labels)), Frame.around(widths[0], None, None).to(device)
    found = run_extraction(oracle, frame, InProcessExecutor(), settings, None, lambda _: None)
    return (predict(found.model, x) == victim.labels(x)).double().mean()


def checks(size: Size) -> Iterator[Check]:
    for name, kind in DEFENSES.items():
        strength = 3.0 if "penalty" in kind.model_construct(strength=1.0).needs else 0.0
        defense = kind(strength=kind.usual_strengths[0] if kind.usual_strengths else strength)
        yield Check(f"defense {name}", partial(defended, defense, size), 1e-6)
    for name in size.architectures:
        yield Check(f"training {name}", partial(trained, name, size), 0.03)
    for name, attack in ATTACKS.items():
        if attack.family is Family.STUDENT:
            yield Check(f"attack {name}", partial(attacked, attack(), size), 0.05)
    for widths in (size.narrow, size.wide):
        name = f"attack cryptanalytic {'-'.join(map(str, widths))}"
        yield Check(name, partial(extracted, widths, CryptanalysisSettings()), 1e-3)


def timed(check: Check, device: str) -> tuple[Tensor, float]:
    started = time.perf_counter()
    return check.run(device), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=best_device(), help="cpu compares the CPU with itself")
    parser.add_argument("--only", default="", help="the start of the checks' names, such as defense")
    parser.add_argument("--rows", type=int, default=Size.rows)
    arguments = parser.parse_args()
    if arguments.device == "cpu" and "--device" not in sys.argv:
        sys.exit("PyTorch sees no GPU here. --device cpu compares the CPU with itself.")
    started, passed = time.perf_counter(), True
    print("| Check | Difference | Allowed | Seconds: CPU | Device | Ratio |\n|---|---|---|---|---|---|")
    for check in checks(replace(Size(), rows=arguments.rows)):
        if not check.name.startswith(arguments.only):
            continue
        if time.perf_counter() - started > MOST_SECONDS:
            print(f"| {check.name} | not run: out of time | | | | |")
            passed = False
            continue
        try:
            (expected, cpu), (found, device) = timed(check, "cpu"), timed(check, arguments.device)
        except Exception as error:  # the other checks still say something
            traceback.print_exc()
            print(f"| {check.name} | failed: {type(error).__name__} | | | | |")
            passed = False
            continue
        difference = float((found - expected).abs().max())
        passed &= difference <= check.tolerance
        cells = (
            f"{difference:.1e}",
            f"{check.tolerance:.0e}",
            f"{cpu:.2f}",
            f"{device:.2f}",
            f"{device / cpu:.2f}",
        )
        print(f"| {check.name} | {' | '.join(cells)} |", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
