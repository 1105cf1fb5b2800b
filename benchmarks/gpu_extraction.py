"""Times one extraction of the published 784-128-64-10 MNIST network on one device, stage by stage.

It needs neither Ray nor MLflow. The attack runs in this process, on one thread unless `--threads` says more.
"""

import argparse
import time
from pathlib import Path

import torch
import victims

from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.attacks.fitting.attack import FittingExtraction
from extractlab.attacks.interface import Knowledge, Workspace
from extractlab.evaluation.metrics import agreement_on
from extractlab.models.training import best_device
from extractlab.targets.local import labelled_random_inputs
from extractlab.targets.oracle import Oracle, TensorLabels

ATTACKS = {"label-only": Cryptanalysis, "fitting": FittingExtraction}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("attack", choices=ATTACKS)
    parser.add_argument("--device", default=best_device())
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--case", choices=victims.CASES, default="mnist")
    parser.add_argument("--published", type=Path, default=Path(), help="holds the model and its pictures")
    parser.add_argument("--max-queries", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print the attack's progress")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    subject = victims.build(options.case, options.seed, published=options.published)
    victim, attack = subject.victim, ATTACKS[options.attack]()
    # Loads CUDA and its solvers off the clock.
    torch.linalg.eigh(torch.eye(2, device=options.device))

    def probabilities(rows):
        return victim.logits(torch.from_numpy(rows)).softmax(dim=1)

    def progress(text: str) -> None:
        if options.verbose:
            print(f"{time.perf_counter() - started:6.1f} s  {text}", flush=True)

    answer = probabilities if attack.reads_probabilities() else TensorLabels(victim.labels)
    knowledge = Knowledge(victim.input_dim, victim.classes, examples=subject.examples, seed=options.seed)
    oracle, started = Oracle(answer, options.max_queries), time.perf_counter()
    workspace = Workspace(device=options.device, progress=progress)
    (copy,) = attack.run(oracle, knowledge, [options.max_queries], workspace)
    seconds, found = time.perf_counter() - started, copy.extraction
    score = agreement_on(copy.model, labelled_random_inputs(victim, subject.examples, options.seed))
    print(
        f"{options.attack} on {options.device} with {options.threads} threads: {seconds:.1f} s, "
        f"{oracle.queries:,} queries, {found.status}, widths {found.widths}, "
        f"agreement {score.rate:.3%} (most common label {score.majority_share:.1%})"
    )
    for stage in found.stages:
        print(f"  {stage.name}: {stage.seconds:.1f} s, {stage.queries:,} queries")


if __name__ == "__main__":
    main()
