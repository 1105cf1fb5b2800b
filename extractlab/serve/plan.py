"""Checks an endpoint's files once, and fixes what every replica, now or later, is to load."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from extractlab.defenses.bundle import Bundle, load_bundle
from extractlab.defenses.secret import find_secret
from extractlab.errors import InputError
from extractlab.serve.keys import KeyBudgets, read_keys
from extractlab.serve.model import ServedModel
from extractlab.serve.settings import EndpointSettings, Limits, ModelSettings
from extractlab.tracking.bundles import locate_bundle


@dataclass(frozen=True)
class PlannedModel:
    """A bundle that was checked, and what a replica needs to load that same one."""

    name: str
    settings: ModelSettings
    folder: Path
    bundle_id: str
    secret: bytes = field(repr=False)

    def load(self, device: str) -> ServedModel:
        # What another node downloaded is not here.
        bundle = load_bundle(self.folder if self.folder.is_dir() else locate_bundle(self.settings.bundle))
        if bundle.id != self.bundle_id:
            raise InputError(
                f"{self.settings.bundle} has changed since the endpoint started, and its replicas must all "
                "answer alike. Start the endpoint again."
            )
        return ServedModel(self.name, _with_overrides(bundle, self.settings).to(device), self.secret, device)


@dataclass(frozen=True)
class EndpointPlan:
    """All that a replica needs. It is an argument of the constructor, which Serve neither shows nor logs."""

    models: tuple[PlannedModel, ...]
    budgets: KeyBudgets | None = field(repr=False)
    ledger: Path | None
    limits: Limits


def plan(settings: EndpointSettings) -> EndpointPlan:
    """Read and check the keys file and each bundle that `settings` name."""
    budgets = None if settings.keys is None else read_keys(settings.keys.expanduser())
    models = tuple(_plan_model(name, model) for name, model in settings.models.items())
    return EndpointPlan(models, budgets, settings.ledger_path, settings)


def _plan_model(name: str, settings: ModelSettings) -> PlannedModel:
    folder = locate_bundle(settings.bundle)
    bundle = _with_overrides(load_bundle(folder), settings)
    secret = find_secret(bundle.id) if bundle.needs_secret else b""
    return PlannedModel(name, settings, folder.absolute(), bundle.id, secret)


def _with_overrides(bundle: Bundle, settings: ModelSettings) -> Bundle:
    """Return the bundle with the endpoint's settings in place of its own."""
    return replace(
        bundle,
        labels_only=bundle.labels_only or settings.labels_only,
        bounds=settings.bounds or bundle.bounds,
        defense=bundle.defense.with_settings(input_step=settings.input_step or bundle.defense.input_step),
    )
