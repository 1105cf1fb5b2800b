"""A sweep's teacher and proxy: trained once, kept in its folder, and shared through an optional cache."""

from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.storage.networks import load_network, save_network
from extractlab.progress import Progress
from extractlab.storage import write_atomic
from extractlab.workflows.folder import content_hash, file_hash


@dataclass(frozen=True)
class Training:
    """All that decides a trained network."""

    role: str
    blueprint: Blueprint
    x: Tensor  # (n, d)
    targets: Tensor  # (n,) labels or (n, K) probabilities
    classes: int
    seed: int

    @property
    def key(self) -> str:
        blueprint = self.blueprint
        start = blueprint.weights and file_hash(blueprint.weights)
        spelt_out = (  # caches hold the hash of exactly this text
            f"Blueprint(architecture={blueprint.architecture!r}, image={blueprint.image!r}, "
            f"recipe={blueprint.recipe_for(len(self.x))!r}, weights=None)"
        )
        return content_hash([self.x, self.targets], f"{spelt_out} {start} {self.classes} {self.seed}")


@dataclass(frozen=True)
class NetworkStore:
    """Where a sweep's trained networks are kept."""

    folder: Path
    cache: Path | None
    has_trials: bool  # whether results already rest on the networks in `folder`
    device: str
    progress: Progress

    def trained(self, training: Training) -> nn.Module:
        """The network in eval mode on the device, always read from its file, as it will be on resuming."""
        path = self.folder / f"{training.role}.safetensors"
        if not path.exists():
            if self.has_trials:
                raise InputError(
                    f"{path} is gone, and a new {training.role} might not match the finished trials. "
                    "Put it back, or use another --out."
                )
            if self.cache:
                write_atomic(path, self._shared(training, self.cache))
            else:
                self._train(training, path)
        return load_network(path).to(self.device)

    def _shared(self, training: Training, cache: Path) -> bytes:
        path = cache / f"{training.role}-{training.key[:16]}.safetensors"
        self.progress.step(f"Looking for the {training.role} in {cache}")
        # A sweep that needs the network while another trains it waits, and so gets the very same one.
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                self._train(training, path)
            load_network(path)  # a damaged file is named here, rather than copied
            return path.read_bytes()

    def _train(self, training: Training, path: Path) -> None:
        blueprint = training.blueprint
        self.progress.step(
            f"Training the {training.role} ({blueprint.architecture}) on {len(training.x):,} rows"
        )
        network = blueprint.fit(
            training.x,
            training.targets,
            training.classes,
            training.seed,
            device=self.device,
            progress=lambda done, epochs, loss: self.progress.update(
                f"Epoch {done} of {epochs}, loss {loss:.3f}"
            ),
        )
        save_network(network, path, blueprint.stored_name, blueprint.inputs)
