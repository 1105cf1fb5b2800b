"""Trains a deep, narrow network on digits, and measures how its rarest switch changes with depth.

python analysis/switching_by_depth.py [--seed N] [--out runs/switching_by_depth.png]
"""

import argparse
import io
from pathlib import Path

import torch
from torch import nn

from extractlab.analysis.figures import switching_figure
from extractlab.analysis.switching import measure_switching
from extractlab.data.dataset import Dataset
from extractlab.data.public.catalog import load_digits
from extractlab.data.splits import split
from extractlab.evaluation.metrics import predict, share
from extractlab.models.architectures.mlp import mlp
from extractlab.models.training import Recipe, one_thread, train
from extractlab.models.victim import Victim
from extractlab.seeds import generator
from extractlab.storage import write_atomic, write_record

FORMAT = 1
HIDDEN = (16,) * 12
RECIPE = Recipe(epochs=100, learning_rate=0.005, batch_size=64)
POINTS = 100_000


def deep_victim(data: Dataset, seed: int) -> Victim:
    network = mlp((data.x.shape[1], *HIDDEN, int(data.y.max()) + 1), seed=seed, dtype=torch.float64)
    source = generator(seed, "deep weights")
    for layer in network[::2]:  # PyTorch's default weights lose the signal over so many layers
        nn.init.orthogonal_(layer.weight, nn.init.calculate_gain("relu"), generator=source)
        nn.init.zeros_(layer.bias)
    train(network, data.x, data.y, RECIPE, seed)
    return Victim(network.requires_grad_(False), "the deep network")


@one_thread()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/switching_by_depth.png"), help="a PNG file")
    options = parser.parse_args()
    splits = split(load_digits(), options.seed)
    victim = deep_victim(splits.pool, options.seed)
    accuracy = share(predict(victim.logits, splits.evaluation.x) == splits.evaluation.y)
    switching = measure_switching(victim, splits.pool.x, options.seed, POINTS)
    if switching is None:
        raise SystemExit("The network gives every input the same label. Try another --seed.")
    layers = [
        {
            "rarest": each.rarest,
            "persistent": each.persistent,
            "dead": each.dead,
            "probabilities": each.probabilities,
        }
        for each in switching.layers
    ]
    image = io.BytesIO()
    switching_figure(switching).savefig(image, format="png", dpi=150)
    write_atomic(options.out, image.getvalue())
    numbers = {
        "seed": options.seed,
        "widths": victim.widths,
        "accuracy": accuracy,
        "points": switching.points,
    }
    write_record(options.out.with_suffix(".json"), FORMAT, {**numbers, "layers": layers})
    print(f"Held-out accuracy {accuracy:.1%}, {switching.points:,} boundary points")
    for depth, layer in enumerate(switching.layers, 1):
        print(f"Layer {depth}: rarest seen {layer.rarest}, {layer.persistent} persistent, {layer.dead} dead")
    print(f"Figure: {options.out}")


if __name__ == "__main__":
    main()
