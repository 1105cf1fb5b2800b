"""Attackers that query an oracle on their own unlabelled rows, and train a student on the answers."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from torch import Tensor, nn

from extractlab.models.mlp import student_network
from extractlab.models.training import Recipe, train
from extractlab.oracle import Oracle
from extractlab.seeds import derive_seed

# From an oracle and rows, (n, d), to what the student learns: (n, K) probabilities or (n,) labels.
Attacker = Callable[[Oracle, Tensor], Tensor]

ATTACKERS: Mapping[str, Attacker] = MappingProxyType({"soft": Oracle.probabilities, "hard": Oracle.labels})


def distil(attacker: Attacker, oracle: Oracle, x: Tensor, classes: int, seed: int) -> nn.Module:
    """A student trained on the answers to `x`, (n, d). With no true labels, it cannot pick a best epoch."""
    seed = derive_seed(seed, "student")
    targets = attacker(oracle, x)
    student = student_network(x, classes, seed)
    train(student, x, targets, Recipe.for_rows(len(x)), seed)
    return student
