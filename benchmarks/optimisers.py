"""What a new process saves by not using torch.optim's classes: python benchmarks/optimisers.py"""

import time

import torch

from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.descent import Adam, minimise


def main() -> None:
    torch.set_num_threads(1)
    x, weight = torch.randn(128, 20), torch.zeros(3, requires_grad=True)
    work = {
        "The first step of extractlab's Adam": lambda: minimise(
            weight.sum, Adam([weight]), [()], lambda _: 0.1
        ),
        "Training a small student": lambda: Blueprint().fit(x, (x[:, 0] > 0).long(), classes=2, seed=0),
        "The first step of torch.optim.SGD": lambda: torch.optim.SGD([weight]).step(),
    }
    for name, run in work.items():
        started = time.process_time()
        run()
        print(f"{name}: {time.process_time() - started:.2f} s")


if __name__ == "__main__":
    main()
