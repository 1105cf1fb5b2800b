"""Checks an endpoint's files once, and fixes what every replica, now or later, is to load."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from extractlab.defenses.bundle import Bundle, load_bundle
from extractlab.defenses.secret import find_secret
from extractlab.errors import InputError
from extractlab.serve.keys import Budgets, read_keys
from extractlab.serve.model import ServedModel
from extractlab.serve.settings import EndpointSettings, Limits, ModelSettings
from extractlab.tracking.bundles import locate_bundle


@dataclass(frozen=True)
class PlannedModel:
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
        return ServedModel(self.name, _adjusted(bundle, self.settings).to(device), self.secret, device)


@dataclass(frozen=True)
class Plan:
    """It reaches replicas as an argument of their constructor, which Serve neither shows nor logs."""

    models: tuple[PlannedModel, ...]
    budgets: Budgets | None = field(repr=False)
    ledger: Path | None
    limits: Limits


def plan(settings: EndpointSettings) -> Plan:
    budgets = None if settings.keys is None else read_keys(settings.keys.expanduser())
    models = tuple(_planned(name, model) for name, model in settings.models.items())
    return Plan(models, budgets, settings.ledger_path, settings)


def _planned(name: str, settings: ModelSettings) -> PlannedModel:
    folder = locate_bundle(settings.bundle)
    bundle = _adjusted(load_bundle(folder), settings)
    secret = find_secret(bundle.id) if bundle.needs_secret else b""
    return PlannedModel(name, settings, folder.absolute(), bundle.id, secret)


def _adjusted(bundle: Bundle, settings: ModelSettings) -> Bundle:
    return replace(
        bundle,
        labels_only=bundle.labels_only or settings.labels_only,
        bounds=settings.bounds or bundle.bounds,
        defense=bundle.defense.with_settings(input_step=settings.input_step or bundle.defense.input_step),
    )
