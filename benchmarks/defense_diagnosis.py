"""Diagnoses a published ResNet-56 with a ResNet-20 as proxy, and checks predicted costs against measured.

FOLDER holds resnet56-4bfd9763.th and resnet20-12fca82f.th, from akamaster/pytorch_resnet_cifar10, and
cifar10-sample.npz with x_test, (1000, 32, 32, 3) uint8, and y_test. Exits with 1 if a prediction is off.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms import Normalize

from extractlab.defenses.diagnosis import Diagnosis, diagnose, measured_cost
from extractlab.defenses.hashing import input_keys
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.pipeline import ALL_SIGNALS, Pipeline, round_inputs
from extractlab.defenses.registry import make_defense
from extractlab.defenses.signals import Signals
from extractlab.models.architectures.resnets import CifarResNet
from extractlab.models.inference import outputs

HOLDOUT_ROWS, EPSILON = 300, 1e-3
MOST_POINTS_OFF = 3
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SETTINGS = (
    *(make_defense("ads", strength) for strength in (0.1, 0.2, 0.5, 1, 3)),
    make_defense("ads", 0.1, temperature=4),
    make_defense("ads-c", 3),
    make_defense("ads-c", 3, enforcement=0.9),
    make_defense("ads-c", 3, enforcement=0.5),
    make_defense("ads-c", 3, min_strength=0.05),
    make_defense("ads-c", 3, sacrifice=4),
)
MASKED, COPIES, NUDGE = make_defense("ads-c", 3, enforcement=0.9), 5, 1e-3  # the nudge is in grey levels


def published(path: Path, depth: int) -> nn.Module:
    """On flat channels-first rows of values from 0 to 255."""
    network = CifarResNet(depth)
    weights = torch.load(path, map_location="cpu", weights_only=True)["state_dict"]
    network.load_state_dict({name.removeprefix("module."): value for name, value in weights.items()})
    normalise = Normalize([255 * each for each in MEAN], [255 * each for each in STD])
    return nn.Sequential(nn.Unflatten(1, (3, 32, 32)), normalise, network).eval()


def show(diagnosis: Diagnosis) -> None:
    margins = " / ".join(f"{diagnosis.margins.percentiles[each]:.1f}" for each in ("10", "50", "90"))
    print(f"Accuracy {diagnosis.accuracy:.1%} on {diagnosis.rows} rows. Margins 10/50/90: {margins}.")
    print(
        f"Median contrast {diagnosis.contrast.percentiles['50']:.1f}, ρ {diagnosis.contrast.spearman:+.2f}."
    )
    print(", ".join(f"{name} {value:.3g}" for name, value in vars(diagnosis.regimes).items()))


def compare_costs(diagnosis: Diagnosis, signals: Signals, y: Tensor) -> float:
    """Returns the largest difference in points, over SETTINGS and over the whole curve of plain ADS."""
    print("\n| Defense | λ | Setting | Predicted | Measured |\n|---|---|---|---|---|")
    pairs = [(each.predicted_cost(signals, y), measured_cost(each, signals, y)) for each in SETTINGS]
    for each, (predicted, measured) in zip(SETTINGS, pairs, strict=True):
        print(f"| {each.name} | {each.strength} | {each.variant} | {predicted:.1%} | {measured:.1%} |")
    pairs += zip(diagnosis.curve.predicted_cost, diagnosis.curve.measured_cost, strict=True)
    return 100 * max(abs(predicted - measured) for predicted, measured in pairs)


def redraw_mask(pipeline: Pipeline, x: Tensor, signals: Signals) -> None:
    """An attacker asks about copies of each image that differ in one pixel, and takes a vote."""
    mask, clean = MASKED.enforced(signals.keys), signals.logits.argmax(dim=1)

    def nudged(amount: float) -> Tensor:
        copy = x.double()
        copy[:, 0] += amount
        return copy

    for amount, step in ((NUDGE, 0), (NUDGE, 1), (1, 1)):
        redrawn = MASKED.enforced(input_keys(round_inputs(nudged(amount), step), pipeline.secret))
        print(f"Nudge {amount}, input_step {step}: {(redrawn != mask).double().mean():.1%} change sides.")
    answers = [MASKED(signals), *(pipeline.serve(nudged(k * NUDGE)) for k in range(1, COPIES))]
    labels = torch.stack([answer.probabilities.argmax(dim=1) for answer in answers])
    for votes in range(1, COPIES + 1, 2):
        wrong = (labels[:votes].mode(dim=0).values != clean).double().mean()
        print(f"A vote of {votes} differs from the clean label on {wrong:.1%}.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    victim = partial(outputs, published(folder / "resnet56-4bfd9763.th", 56))
    proxy = published(folder / "resnet20-12fca82f.th", 20)
    with np.load(folder / "cifar10-sample.npz") as sample:
        images = torch.from_numpy(sample["x_test"]).permute(0, 3, 1, 2).flatten(1)
        y = torch.from_numpy(sample["y_test"]).long()[HOLDOUT_ROWS:]
    holdout, x = images[:HOLDOUT_ROWS], images[HOLDOUT_ROWS:]

    calibration = calibrate(proxy, holdout, victim(holdout), EPSILON)
    print(f"‖g‖ = {calibration.gradient_norm:.2f}\n\n| ε | Relative error | Cosine | Magnitude ratio |")
    for fit in calibration.curve:
        print(
            f"| {fit.epsilon:.0e} | {fit.relative_error:.4f} | {fit.cosine:.4f} | {fit.magnitude_ratio:.3f} |"
        )
    pipeline = Pipeline(victim, MASKED, calibration.penalty, b"benchmark")
    signals = pipeline.signals(x, ALL_SIGNALS)
    diagnosis = diagnose(signals, y)
    show(diagnosis)
    worst = compare_costs(diagnosis, signals, y)
    print(f"\nPredictions are at most {worst:.1f} points off. The target is {MOST_POINTS_OFF}.\n")
    redraw_mask(pipeline, x, signals)
    return int(worst > MOST_POINTS_OFF)


if __name__ == "__main__":
    raise SystemExit(main())
