"""Times one soft distillation against the Adversarial Robustness Toolbox's KnockoffNets.

Both get the same victim, student, rows, optimiser, batch size and epochs. The time covers querying, building
the student and training it. It is the processor time of one thread, over interleaved repeats.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import torch
from art.attacks.extraction import KnockoffNets
from art.estimators.classification import PyTorchClassifier
from torch import nn

from extractlab.attacks.interface import Knowledge, Workspace
from extractlab.attacks.students.soft import Soft
from extractlab.data.public.catalog import load_named
from extractlab.errors import InputError
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.inference import outputs
from extractlab.models.training import Recipe
from extractlab.models.victim import Victim
from extractlab.targets.oracle import Oracle

# Data, architecture of victim and student, rows, epochs.
CASES = {
    "digits": ("digits", "mlp", 1280, 50),
    "fashion-mnist": ("fashion-mnist", "cnn", 2560, 3),
}


class SoftCrossEntropy(nn.Module):
    """Given nn.CrossEntropyLoss itself, the Toolbox would reduce the served vectors to labels."""

    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits, targets)


def ours(victim: Victim, knowledge: Knowledge) -> nn.Module:
    oracle = Oracle(lambda rows: victim.logits(torch.from_numpy(rows)).softmax(dim=1), len(knowledge.rows))
    return next(Soft().run(oracle, knowledge, [oracle.max_queries], Workspace())).model


def toolbox(victim: Victim, knowledge: Knowledge) -> nn.Module:
    recipe = knowledge.student.recipe_for(len(knowledge.rows))
    student = knowledge.student.build(knowledge.rows, knowledge.classes, knowledge.seed)
    optimiser = torch.optim.SGD(
        student.parameters(),
        lr=recipe.learning_rate,
        momentum=recipe.momentum,
        nesterov=True,
        weight_decay=recipe.weight_decay,
    )
    wrap = partial(
        PyTorchClassifier,
        loss=SoftCrossEntropy(),
        input_shape=(victim.input_dim,),
        nb_classes=knowledge.classes,
        device_type="cpu",
    )
    attack = KnockoffNets(
        wrap(nn.Sequential(victim.network, nn.Softmax(dim=1))),
        batch_size_fit=recipe.batch_size,
        batch_size_query=recipe.batch_size,
        nb_epochs=recipe.epochs,
        nb_stolen=len(knowledge.rows),
        verbose=False,
        use_probability=True,
    )
    attack.extract(knowledge.rows.float().numpy(), thieved_classifier=wrap(student, optimizer=optimiser))
    return student.eval()


def measure(case: str, repeats: int) -> str:
    name, architecture, rows, epochs = CASES[case]
    train, test = load_named(name)
    train, test = train.take(torch.arange(rows)), test.take(torch.arange(min(len(test), 1000)))
    blueprint = Blueprint(architecture, train.inputs, Recipe(epochs))
    victim = Victim(blueprint.fit(train.x, train.y, 10, seed=0), "victim")
    seconds: dict[str, list[float]] = {"ours": [], "toolbox": []}
    accuracy: dict[str, list[float]] = {"ours": [], "toolbox": []}
    for attack in (ours, toolbox):  # the first call of each pays for imports
        attack(
            victim,
            Knowledge.of_rows(train.x[:256], 10, student=Blueprint(architecture, train.inputs, Recipe(1))),
        )
    for seed in range(repeats):
        np.random.seed(seed)
        for attack in (ours, toolbox) if seed % 2 else (toolbox, ours):
            started = time.process_time()
            student = attack(victim, Knowledge.of_rows(train.x, 10, seed=seed, student=blueprint))
            seconds[attack.__name__].append(time.process_time() - started)
            right = outputs(student, test.x).argmax(dim=1) == test.y
            accuracy[attack.__name__].append(float(right.double().mean()))
    ratios = [mine / theirs for mine, theirs in zip(seconds["ours"], seconds["toolbox"], strict=True)]
    cells = [
        f"{statistics.median(seconds[side]):.2f} s, {statistics.mean(accuracy[side]):.1%}" for side in seconds
    ]
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {name}, `{architecture}`, {rows:,} rows, {epochs} epochs | {' | '.join(cells)} | {ratio} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Case | extractlab: time, accuracy | KnockoffNets | Ratio: median (range) |\n|---|---|---|---|")
    for case in arguments.cases:
        try:
            print(measure(case, arguments.repeats), flush=True)
        except InputError as error:
            print(f"Skipped {case}: {error}")


if __name__ == "__main__":
    main()
