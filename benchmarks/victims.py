"""The victims that extraction is measured on. A case and a seed fix the weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer, make_classification
from torch import Tensor, nn

from extractlab.data.public.catalog import load_digits, load_named
from extractlab.models.architectures.mlp import mlp
from extractlab.models.architectures.synthetic import balanced
from extractlab.models.loading import load_victim
from extractlab.models.storage.networks import load_network, save_network
from extractlab.models.training import one_thread
from extractlab.models.victim import Victim
from extractlab.rows.numbers import feature_scales
from extractlab.seeds import generator, seeded

FASHION_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CACHE = Path(__file__).resolve().parents[1] / "runs" / "victims"
HELD_OUT_SHARE = 0.2
EXAMPLE_ROWS = 2000  # the most training rows that the attack is shown
BATCH_ROWS, LEARNING_RATE = 64, 1e-3


@dataclass(frozen=True)
class Case:
    widths: tuple[int, ...]
    data: str | None = None  # without data, the victim is balanced and not trained
    epochs: int = 0
    slope: float = 0.0
    activation: type[nn.Module] | None = None  # in place of ReLU
    persistent: Mapping[int, int] | None = None  # planted in a balanced victim, by layer
    dtype: torch.dtype = torch.float64
    standardise: bool = False  # train on standardised rows, then fold that into the first layer
    inputs: bool = False  # the attack is given example rows
    bounds: tuple[float, float] | None = None
    file: str | None = None  # somebody else's weights, in the folder of published models
    channels: tuple[int, ...] = ()  # of 3 × 3 convolutions of 8 × 8 digits, each with average pooling
    rows: str | None = None  # example pictures for the attack, in that folder too


CASES = {
    "balanced": Case((32, 32, 32, 32, 10)),
    "leaky": Case((32, 32, 32, 32, 10), slope=0.1),
    "digits": Case((64, 32, 32, 10), "digits", 100),
    "digits-wide": Case((64, 64, 64, 10), "digits", 100),
    "digits-float32": Case((64, 32, 32, 10), "digits", 100, dtype=torch.float32),
    "digits-tanh": Case((64, 32, 32, 10), "digits", 100, activation=nn.Tanh),
    "digits-gelu": Case((64, 32, 32, 10), "digits", 100, activation=nn.GELU),
    "digits-cnn": Case((64, 10), "digits", 100, channels=(8, 16)),
    "cancer": Case((30, 16, 16, 2), "cancer", 100, standardise=True, inputs=True),
    "fashion": Case((784, 32, 16, 10), "fashion", 10),
    "fraud": Case((20, 16, 16, 2), "fraud", 10, standardise=True, inputs=True),
    "persistent-1": Case((32, 32, 32, 32, 10), persistent={1: 2}),
    "persistent-2": Case((32, 32, 32, 32, 10), persistent={2: 3}),
    "digits-3-layers": Case((64, 16, 16, 16, 10), "digits", 100),
    "digits-deep": Case((64, *[16] * 4, 10), "digits", 100),
    "fashion-deep": Case((784, *[16] * 4, 10), "fashion", 10),
    "fashion-deeper": Case((784, *[16] * 6, 10), "fashion", 10),
    "digits-bounded": Case((64, 32, 32, 10), "digits", 100, inputs=True, bounds=(0, 1)),
    "cifar": Case((64, *[64] * 4, 10), file="cifar-mlp-64x4.pth"),
    "mnist": Case((784, 128, 64, 10), file="mnist_fc_3layer.pth", rows="mnist-sample.npz"),
    "fashion-wide": Case((784, 256, 128, 10), "fashion", 10),
    "tiny": Case((8, 6, 3)),
}
DEFAULT_CASES = ("balanced", "leaky", "digits", "digits-float32", "cancer", "fashion")


@dataclass(frozen=True)
class Subject:
    victim: Victim
    examples: Tensor | None = None  # (n, d) training rows, if the case gives the attack any
    held_out: Tensor | None = None  # (m, d) rows that neither training nor the attack saw
    accuracy: float | None = None  # the victim's, on those


def obstacle(name: str, fashion: Path, published: Path) -> str | None:
    """Why the case cannot run here, if it cannot."""
    case = CASES[name]
    if case.data == "fashion" and not any(fashion.glob("train-images-idx3-ubyte*")):
        return f"{fashion} lacks Fashion-MNIST. Install dataset-fashion-mnist, or give --fashion-mnist."
    if case.file and not (published / case.file).is_file():
        return f"{published} lacks {case.file}. Give its folder with --published."
    return None


def build(name: str, seed: int, fashion: Path = FASHION_FOLDER, published: Path = Path()) -> Subject:
    case = CASES[name]
    if case.file:
        network = load_victim(published / case.file).network.double()
        pictures = case.rows and torch.from_numpy(np.load(published / case.rows)["x"])
        return Subject(Victim(network, name), pictures.flatten(1).double() / 255 if case.rows else None)
    if case.data is None:
        network = balanced(case.widths, seed, slope=case.slope, persistent=case.persistent)
        return Subject(Victim(network.to(case.dtype), name))
    x, y = _table(case.data, fashion)
    order = torch.randperm(len(x), generator=generator(seed, "split"))
    held_out, seen = order.tensor_split([int(HELD_OUT_SHARE * len(x))])
    recipe = (
        case.widths,
        case.epochs,
        case.slope,
        case.standardise,
        HELD_OUT_SHARE,
        BATCH_ROWS,
        LEARNING_RATE,
        case.activation,
        *case.channels,
    )
    path = CACHE / f"{case.data}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}-{seed}.safetensors"
    if not path.exists():
        save_network(_trained(case, x[seen], y[seen], seed), path)
    network = load_network(path).to(case.dtype).requires_grad_(False).eval()
    victim = Victim(network, name, input_dim=x.shape[1])
    accuracy = float((victim.logits(x[held_out]).argmax(1) == y[held_out]).double().mean())
    return Subject(victim, x[seen[:EXAMPLE_ROWS]] if case.inputs else None, x[held_out], accuracy)


@one_thread()
@torch.enable_grad()
def _trained(case: Case, x: Tensor, y: Tensor, seed: int) -> nn.Sequential:
    """Plain Adam in float64: no weight decay, no schedule."""
    centre, scale = torch.zeros_like(x[0]), torch.ones_like(x[0])
    if case.standardise:
        centre, scale = x.mean(0), feature_scales(x)
    network = mlp(case.widths, seed=seed, slope=case.slope, dtype=torch.float64)
    if case.activation:
        network = nn.Sequential(
            *(each if isinstance(each, nn.Linear) else case.activation() for each in network)
        )
    if case.channels:
        with seeded(seed, "convolutions"):
            stages = [
                (nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2))
                for before, after in pairwise((1, *case.channels))
            ]
        front = nn.Unflatten(1, (1, 8, 8)), *chain(*stages), nn.Flatten()
        network = nn.Sequential(*front, *network).double()
    optimiser, shuffle = torch.optim.Adam(network.parameters(), LEARNING_RATE), generator(seed, "batches")
    for _ in range(case.epochs):
        for rows in torch.randperm(len(x), generator=shuffle).split(BATCH_ROWS):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network((x[rows] - centre) / scale), y[rows]).backward()
            optimiser.step()
    if case.standardise:
        state = network.state_dict()
        state["0.weight"] /= scale
        state["0.bias"] -= state["0.weight"] @ centre
    return network


def _table(data: str, fashion: Path) -> tuple[Tensor, Tensor]:
    """Rows and labels. Pixels run from 0 to 1, and the cancer table keeps its own units."""
    if data == "cancer":
        x, y = load_breast_cancer(return_X_y=True)
        return torch.from_numpy(x), torch.from_numpy(y).long()
    if data == "fraud":  # made up, with 1.5% of the rows in the rare class
        x, y = make_classification(
            40_000, 20, n_informative=10, weights=[0.985], flip_y=0.002, random_state=0
        )
        return torch.from_numpy(x), torch.from_numpy(y).long()
    if data == "digits":
        return (digits := load_digits()).x, digits.y
    rows, _ = load_named("fashion-mnist", fashion)
    return rows.x.double() / 255, rows.y
