"""One training loop for victims, proxies and students."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.sgd import sgd

from extractlab.errors import InputError, RunError
from extractlab.models.image import Image, augment
from extractlab.models.replay import Replayed, Step
from extractlab.seeds import generator

# Called after each epoch with the epochs done, the epochs in all, and that epoch's mean loss.
EpochCallback = Callable[[int, int, float], None]

MOST_MOVED_BYTES = 2**30  # of rows that go to the network's device at once. More go batch by batch


@dataclass(frozen=True)
class Recipe:
    """The ADS-C paper's optimiser: SGD with Nesterov momentum and weight decay, under cosine annealing."""

    epochs: int
    learning_rate: float = 0.05
    batch_size: int = 128
    momentum: float = 0.9
    weight_decay: float = 1e-4
    warmup_epochs: int = 0  # of `epochs`, in which the rate rises linearly; annealing takes the rest
    crop_padding: int = 0  # pixels of zeros around an image, from which its own size is cut at random
    flip: bool = False  # mirror half of the images

    def __post_init__(self) -> None:
        rules = {
            "epochs": (self.epochs >= 1, "1 or more"),
            "learning_rate": (0 < self.learning_rate < math.inf, "above 0"),
            "batch_size": (self.batch_size >= 1, "1 or more"),
            "momentum": (0 <= self.momentum < 1, "from 0 to below 1"),
            "weight_decay": (0 <= self.weight_decay < math.inf, "0 or more"),
            "warmup_epochs": (self.warmup_epochs >= 0, "0 or more"),
            "crop_padding": (self.crop_padding >= 0, "0 or more"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise InputError(f"A recipe's {name} must be {wanted}, not {getattr(self, name)}.")

    @property
    def augments(self) -> bool:
        """Whether it crops or mirrors the images."""
        return self.flip or self.crop_padding > 0

    @classmethod
    def for_rows(cls, rows: int, min_steps: int = 1000, min_epochs: int = 20) -> "Recipe":
        """A recipe with enough epochs for a small network to converge on `rows` rows, few or many."""
        return cls(epochs=max(min_epochs, math.ceil(min_steps / math.ceil(rows / cls.batch_size))))

    def rate(self, epoch: int) -> float:
        """The learning rate of `epoch`, from 0. A run shorter than its warm-up still reaches the peak."""
        warmup = min(self.warmup_epochs, self.epochs - 1)
        share = (epoch + 1) / warmup if epoch < warmup else cosine(epoch - warmup, self.epochs - warmup)
        return self.learning_rate * share


def cosine(step: int, steps: int) -> float:
    """The share of the full rate at `step`, from 1 at the first towards 0 after the last."""
    return (1 + math.cos(math.pi * step / steps)) / 2


class Nesterov:
    """SGD with Nesterov momentum, through PyTorch's functional interface.

    The first use of a torch.optim class imports PyTorch's compiler, which takes as long again as importing
    PyTorch. Every worker of every audit trains with this, and would pay that.
    """

    def __init__(self, parameters: Iterable[Tensor], momentum: float, weight_decay: float) -> None:
        self._parameters, self._momentum, self._weight_decay = list(parameters), momentum, weight_decay
        self._velocities: list[Tensor | None] = [None] * len(self._parameters)

    def step(self, loss: Tensor, rate: float) -> None:
        """Take one step down `loss`, at the learning rate `rate`."""
        # Gradients are not left on the parameters, or they would travel with every copy of the network.
        self.apply(torch.autograd.grad(loss, self._parameters), rate)

    def apply(self, gradients: Sequence[Tensor], rate: float) -> None:
        """Take one step against `gradients`, which it may change."""
        with torch.no_grad():
            sgd(
                self._parameters,
                list(gradients),
                self._velocities,
                foreach=True,
                lr=rate,
                momentum=self._momentum,
                nesterov=self._momentum > 0,
                weight_decay=self._weight_decay,
                dampening=0.0,
                maximize=False,
            )


def best_device() -> str:
    """The device to train on. On CUDA, this also makes convolutions repeatable and true float32.

    cuDNN's default, TF32, keeps ten bits: fewer than the difference between the proxy's clones needs.
    Only `train` uses it.
    """
    if not torch.cuda.is_available():
        return "cpu"
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    return "cuda"


@contextmanager
def one_thread() -> Iterator[None]:
    """Run the block on one thread. For a small network, more gain nothing, stall, and change the rounding."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _tf32_convolutions() -> Iterator[None]:
    """Let cuDNN use the tensor cores in the block. A batch's gradient is far noisier than their rounding."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def train(
    network: nn.Module,
    x: Tensor,
    targets: Tensor,
    recipe: Recipe,
    seed: int,
    image: Image | None = None,
    progress: EpochCallback | None = None,
) -> None:
    """Fit `network` in place and leave it in eval mode, as it is after the last step.

    `targets` are (n,) labels or (n, K) probabilities. Cross-entropy to probabilities differs from the KL
    divergence by a constant, so one loss serves both. The rows `x`, (n, d), keep their type, and may
    be on another device than the network. A recipe that augments needs `image`.
    """
    if recipe.augments and image is None:
        raise InputError("Only images can be cropped and flipped. Train these rows without that.")
    optimiser = Nesterov(network.parameters(), recipe.momentum, recipe.weight_decay)
    shuffle, crops = generator(seed, "batches"), generator(seed, "augmentation")
    weight = next(network.parameters())
    x = x.to(weight.device) if x.nbytes <= MOST_MOVED_BYTES else x
    targets = targets.to(x.device, weight.dtype if targets.is_floating_point() else torch.int64)
    # Batches of nearly equal size: a last one of a few rows would undo each epoch with a noisy step.
    batches = math.ceil(len(x) / recipe.batch_size)
    loss_and_gradients = _differentiated(network)
    network.train()
    with torch.enable_grad(), _tf32_convolutions():
        for epoch in range(1, recipe.epochs + 1):
            losses, rate = [], recipe.rate(epoch - 1)
            for rows in torch.randperm(len(x), generator=shuffle).to(x.device).tensor_split(batches):
                batch = x.index_select(0, rows).to(weight.device)
                if recipe.augments and image is not None:
                    batch = augment(batch, image, recipe.crop_padding, recipe.flip, crops)
                loss, *gradients = loss_and_gradients(batch, targets[rows].to(weight.device))
                optimiser.apply(gradients, rate)
                losses.append(loss.clone())
            mean_loss = float(torch.stack(losses).mean())
            if not math.isfinite(mean_loss):
                check_finite(network)  # now, and not hours later
            if progress is not None:
                progress(epoch, recipe.epochs, mean_loss)
    network.eval()
    check_finite(network)


def _differentiated(network: nn.Module) -> Step:
    """From a batch and its targets to the loss, followed by its gradient for each parameter."""
    parameters = list(network.parameters())

    def step(batch: Tensor, targets: Tensor) -> Sequence[Tensor]:
        loss = cross_entropy(network(batch), targets)
        return loss.detach(), *torch.autograd.grad(loss, parameters)

    convolves = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
    return Replayed(step) if convolves and parameters[0].is_cuda else step


def check_finite(network: nn.Module) -> None:
    """Raise if training diverged. Such a student would score at chance, and read as a defense that works."""
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise RunError(
            "Training diverged. Look for extreme outliers in the data, or lower the learning rate."
        )
