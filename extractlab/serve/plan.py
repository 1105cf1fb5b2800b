"""Checks an endpoint's files once, and fixes what every replica, now or later, is to load."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from extractlab.defenses.bundle import Bundle, load_bundle
from extractlab.defenses.guard.buckets import GuardMode
from extractlab.defenses.secret import find_secret
from extractlab.errors import InputError
from extractlab.serve.keys import KeyTable, read_keys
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
    guard_note: str | None = None  # what the guard cannot do for it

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
    keys: KeyTable | None = field(repr=False)  # as they are at start-up
    keys_file: Path | None
    ledger: Path | None
    limits: Limits
    guard: GuardMode
    suspend_unlike: bool


def plan(settings: EndpointSettings) -> EndpointPlan:
    """Read and check the keys file and each bundle that `settings` name."""
    keys_file = settings.keys and settings.keys.expanduser().absolute()
    keys = None if settings.keys is None else read_keys(settings.keys.expanduser())
    models = tuple(_plan_model(name, model, settings) for name, model in settings.models.items())
    return EndpointPlan(
        models, keys, keys_file, settings.ledger_path, settings, settings.guard, settings.suspend_unlike
    )


def _plan_model(name: str, settings: ModelSettings, endpoint: EndpointSettings) -> PlannedModel:
    folder = locate_bundle(settings.bundle)
    bundle = _with_overrides(load_bundle(folder), settings)
    secret = find_secret(bundle.id) if bundle.needs_secret else b""
    note = None if endpoint.guard == GuardMode.OFF else _check_guard(bundle, settings.bundle, endpoint)
    return PlannedModel(name, settings, folder.absolute(), bundle.id, secret, note)


def _check_guard(bundle: Bundle, source: str, endpoint: EndpointSettings) -> str | None:
    """Refuse a guard that could not do what it is set to. Return a note if it can do only a part."""
    if bundle.guard is None:
        raise InputError(
            f"{source} has no guard: it was made before bundles had one. Run its extractlab defend command "
            "again with a new --out, and serve that bundle."
        )
    if bundle.guard.unit is not None:
        return None
    cause = f"The guard cannot meter the boundary of {source}: {bundle.guard.obstacle}."
    if bundle.guard.profile is None:
        raise InputError(f"{cause} Nor has it a numeric feature to compare with the data. Use --guard off.")
    if endpoint.guard == GuardMode.SUSPEND and not endpoint.suspend_unlike:
        raise InputError(
            f"{cause} It would suspend nobody. --guard alert still reports rows unlike the data, and "
            "--suspend-unlike suspends a key for them."
        )
    return f"{cause} It watches only rows unlike the data."


def _with_overrides(bundle: Bundle, settings: ModelSettings) -> Bundle:
    """Return the bundle with the endpoint's settings in place of its own."""
    guard = bundle.guard
    if guard and guard.unit and settings.input_step not in (None, bundle.defense.input_step):
        obstacle = "--input-step rounds its inputs, so its scores jump at the boundary"
        guard = guard.model_copy(update={"unit": None, "obstacle": obstacle})
    return replace(
        bundle,
        guard=guard,
        labels_only=bundle.labels_only or settings.labels_only,
        bounds=settings.bounds or bundle.bounds,
        defense=bundle.defense.with_settings(input_step=settings.input_step or bundle.defense.input_step),
    )
