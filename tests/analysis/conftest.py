import pytest
import torch

from extractlab.defenses.diagnosis import diagnose
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.registry import make_defense
from extractlab.defenses.signals import Signals
from extractlab.evaluation.result import Result
from extractlab.models.architectures.mlp import mlp

TEACHER = 0.9


def _trials(defense, accuracies, cost=0.0, kl=0.0, attack="soft", **others):
    """A row for each of `accuracies`, with seeds 0, 1, ..., against a teacher of 90%."""
    fields = {
        "defense": defense.name,
        "strength": defense.strength,
        "settings": defense.settings,
        "variant": defense.variant,
        "queries": 100,
        "victim_accuracy": TEACHER,
        "served_accuracy": TEACHER - cost,
        "majority_share": 0.1,
        "random_agreement": 0.5,
        "random_majority_share": 0.3,
        "served_kl": kl,
        "calibration_error": 0.02,
        "low_confidence_share": min(1.0, kl),
        "labels_changed": round(1000 * cost),
        "status": "",
        "seconds": 1.0,
    }
    return [
        Result(attack=attack, seed=seed, student_accuracy=each, agreement=each, **fields | others)
        for seed, each in enumerate(accuracies)
    ]


@pytest.fixture(scope="session")
def trials():
    return _trials


@pytest.fixture(scope="session")
def paper_rows():
    """Made-up trials of every experiment in the paper. The two seeds lie two points apart."""

    def pair(defense, mean, cost=0.0, kl=0.0, **others):
        return _trials(defense, (mean - 0.01, mean + 0.01), cost, kl, **others)

    return [
        *pair(UNDEFENDED, 0.80),
        *pair(UNDEFENDED, 0.79, attack="hard"),
        *pair(make_defense("ads", 1), 0.70, 0.20, 1.0, predicted_cost=0.22),
        *pair(make_defense("ads", 3), 0.30, 0.60, 5.0, predicted_cost=0.61),
        *pair(make_defense("ads-c", 1), 0.74, kl=0.2),
        *pair(make_defense("ads-c", 3), 0.60, kl=0.8),
        *pair(make_defense(temperature=4), 0.82, kl=0.3),
        *pair(make_defense("ads", 1, temperature=4), 0.40, 0.55, 4.0),
        *pair(make_defense("ads-c", 0, gate=0.5), 0.80, kl=0.5),
        *pair(make_defense("ads-c", 3, gate=0.5), 0.60, kl=1.1),
        *pair(make_defense("ads-c", 3, floor=0.2), 0.62, kl=0.7),
        *pair(make_defense("ads-c", 3, enforcement=0.9), 0.54, 0.06, 1.2),
        *pair(make_defense("ads-c", 3, enforcement=0.9), 0.76, 0.06, 1.2, attack="hard"),
        *pair(make_defense("ads-c", 3, min_strength=0.2), 0.60, 0.01, 0.8),
        *pair(make_defense("ads-c", 3, sacrifice=1), 0.59, 0.04, 1.5),
    ]


@pytest.fixture(scope="session")
def diagnosis_record():
    """The content of a diagnosis.json, for random logits and a small proxy."""
    source = torch.Generator().manual_seed(0)
    x, logits = (torch.randn(200, width, generator=source, dtype=torch.float64) for width in (4, 3))
    calibration = calibrate(mlp((4, 5, 3), dtype=torch.float64), x, logits)
    found = diagnose(Signals(logits, calibration.penalty(x)), logits.argmax(dim=1))
    return {"diagnosis": found.to_json(), "calibration": calibration.to_json()}
