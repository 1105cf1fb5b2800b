"""Trains victims, proxies and students by a recipe of epochs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from extractlab.errors import InputError, RunError
from extractlab.models.descent import Batch, Nesterov, cosine, minimise
from extractlab.rows.pictures import Image, augment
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

    def batches(self, rows: int) -> int:
        """How many batches an epoch has. They are of nearly equal size, since a small last one is noisy."""
        return math.ceil(rows / self.batch_size)

    def follow(
        self,
        loss: Callable[..., Tensor],
        parameters: Iterable[Tensor],
        rows: int,
        epoch: Callable[[], Iterable[Batch]],
        after_epoch: Callable[[int, Tensor], None],
        replay: bool = False,
    ) -> None:
        """Minimise `loss` on the batches that each call of `epoch` makes of that many `rows`.

        `after_epoch` gets the epochs done and the last one's mean loss.
        """
        batches, losses = self.batches(rows), list[Tensor]()

        def after_step(step: int, outputs: Sequence[Tensor]) -> None:
            losses.append(outputs[0].clone())
            if len(losses) == batches:
                after_epoch(step // batches + 1, torch.stack(losses).mean(dim=0))
                losses.clear()

        minimise(
            loss,
            Nesterov(parameters, self.momentum, self.weight_decay),
            (batch for _ in range(self.epochs) for batch in epoch()),
            lambda step: self.rate(step // batches),
            after_step=after_step,
            replay=replay,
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
    shuffle, crops = generator(seed, "batches"), generator(seed, "augmentation")
    weight = next(network.parameters())
    x = x.to(weight.device) if x.nbytes <= MOST_MOVED_BYTES else x
    targets = targets.to(x.device, weight.dtype if targets.is_floating_point() else torch.int64)

    def epoch() -> Iterator[Batch]:
        order = torch.randperm(len(x), generator=shuffle).to(x.device)
        for rows in order.tensor_split(recipe.batches(len(x))):
            batch = x.index_select(0, rows).to(weight.device)
            if recipe.augments and image is not None:
                batch = augment(batch, image, recipe.crop_padding, recipe.flip, crops)
            yield batch, targets.index_select(0, rows).to(weight.device)

    def loss(batch: Tensor, wanted: Tensor) -> Tensor:
        return cross_entropy(network(batch), wanted)

    def after_epoch(done: int, mean: Tensor) -> None:
        if not math.isfinite(mean_loss := float(mean)):
            check_finite(network)
        if progress is not None:
            progress(done, recipe.epochs, mean_loss)

    replay = weight.is_cuda and any(isinstance(layer, nn.Conv2d) for layer in network.modules())
    network.train()
    with _tf32_convolutions():
        recipe.follow(loss, network.parameters(), len(x), epoch, after_epoch, replay)
    network.eval()
    check_finite(network)


def check_finite(network: nn.Module) -> None:
    """Raise if training diverged. Such a student would score at chance, and read as a defense that works."""
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise RunError(
            "Training diverged. Look for extreme outliers in the data, or lower the learning rate."
        )
