"""What `extract --url` and `audit --url` share: finding the model, and a folder that holds every count."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from extractlab.analysis.scoring import inside, random_inputs
from extractlab.data.source import Data, load_data, match_features
from extractlab.errors import InputError
from extractlab.models.options import ModelOptions
from extractlab.progress import Progress
from extractlab.seeds import generator
from extractlab.storage import read_record, write_record
from extractlab.targets.endpoint.address import parse_address, read_key
from extractlab.targets.endpoint.budget import Budget
from extractlab.targets.endpoint.client import Endpoint
from extractlab.targets.endpoint.http import Connection
from extractlab.targets.endpoint.metadata import RemoteModel, discover
from extractlab.targets.meter import FAILED_REQUESTS, RESUMING, SCORING, metering
from extractlab.workflows.copying import CopySettings
from extractlab.workflows.folder import Identity, content_hash, default_folder
from extractlab.workflows.opening import Sources
from extractlab.workflows.remote_samples import Sample

ANSWERS_FOLDER, QUERIES_FILE, QUERIES_FORMAT = "answers", "queries.json", 1
ATTACK, TRAINING, SMOOTHING = "label-only attack", "training rows", "smoothing"
# Random inputs, for scoring and again for training. They resolve 0.01%, and wide ones are fewer.
RANDOM_ROWS, FEWEST_RANDOM_ROWS, RANDOM_VALUES = 10_000, 500, 2**22


@dataclass(frozen=True)
class Remote:
    """What the user gave."""

    url: str
    rate_limit: float | None = None  # rows a second


@dataclass(frozen=True)
class Target:
    connection: Connection
    model: RemoteModel
    data: Data | None
    max_queries: int

    def identity(self, command: str, seed: int) -> Identity:
        """Without the URL, since a server may move. `Session` checks that its answers are the same."""
        model, parts = self.model, self.data.parts if self.data else ()
        described = (model.input, model.class_names, model.feature_names)
        return {
            "command": command,
            "endpoint": content_hash((), repr(described)),
            "data": content_hash(column for part in parts for column in (part.x, part.y)) if parts else None,
            "seed": seed,
        }

    def default_folder(self, identity: Identity) -> Path:
        return default_folder(identity | {"url": self.model.url})


@dataclass(frozen=True)
class Session:
    endpoint: Endpoint
    random: Sample  # these two score copies, and no attacker sees them
    held_out: Sample
    pool: Sample  # these two train students
    spare: Sample  # more random inputs
    warnings: tuple[str, ...] = ()


@contextmanager
def opened(remote: Remote, sources: Sources, settings: CopySettings, *, labelled: bool) -> Iterator[Target]:
    """Checks all that can be checked without a query."""
    if sources.model is not None or sources.options != ModelOptions():
        raise InputError("Give --url without --model, and without the options that say how to read a model.")
    if settings.max_queries is None:
        raise InputError("--url needs --max-queries: the most rows that may be sent to the endpoint.")
    if remote.rate_limit is not None and not 0 < remote.rate_limit < math.inf:
        raise InputError("--rate-limit must be a number of rows a second above 0.")
    if sources.data is None and sources.target is not None:
        raise InputError("--target names a column of --data. Give both.")
    with closing(Connection(parse_address(remote.url), read_key(), remote.rate_limit)) as connection:
        data = None if sources.data is None else load_data(sources.data, sources.target, labelled=labelled)
        model = discover(connection, None if data is None else data.rows.shape or (data.rows.x.shape[1],))
        yield Target(connection, model, data and _matched(data, model), settings.max_queries)


def _matched(data: Data, model: RemoteModel) -> Data:
    data = match_features(data, model.feature_names)
    rows = data.rows
    if rows.x.shape[1] != model.input_dim:
        raise InputError(
            f"{model.name} takes {model.input_dim} features, but each row of {rows.name} has "
            f"{rows.x.shape[1]}. Check that the endpoint and the data belong together."
        )
    own, taken = ([size for size in shape if size > 1] for shape in (rows.shape, model.input.shape))
    if min(len(own), len(taken)) > 1 and own != taken:
        raise InputError(
            f"{model.name} takes rows of shape {model.input.shape}, but those of {rows.name} have "
            f"{rows.shape}. Store them in the endpoint's order."
        )
    return data


@contextmanager
def session_in(
    folder: Path,
    rounds: Path,
    target: Target,
    pool: Tensor,
    held_out: Tensor,
    settings: CopySettings,
    progress: Progress,
    *,
    scored: bool = False,
) -> Iterator[Session]:
    """Go on from the counts and answers in `folder`, and from the attack's count in `rounds`.

    `pool` and `held_out`, (n, d), may be empty. If `scored`, their probabilities are kept too.
    """
    answers, dim = folder / ANSWERS_FOLDER, target.model.input_dim
    count = min(RANDOM_ROWS, max(FEWEST_RANDOM_ROWS, RANDOM_VALUES // dim))
    examples, bounds = pool if len(pool) else None, settings.bounds

    def drawn(name: str, purpose: str) -> Sample:
        rows = random_inputs(count, dim, examples, generator(settings.seed, f"remote {name}"), bounds)
        return Sample(rows, purpose, answers / f"{name}.safetensors")

    def given(name: str, purpose: str, rows: Tensor) -> Sample:
        rows = rows if bounds is None else rows[inside(rows.double(), bounds)]
        return Sample(rows, purpose, answers / f"{name}.safetensors", scored)

    samples = (
        drawn("random", SCORING),
        given("held-out", SCORING, held_out),
        given("pool", TRAINING, pool),
        drawn("spare", TRAINING),
    )
    homes = {
        each: answers / each.split()[0] for each in (TRAINING, SMOOTHING, SCORING, RESUMING, FAILED_REQUESTS)
    }
    with ExitStack() as stack:
        meters = {
            each: stack.enter_context(metering(home)) for each, home in {ATTACK: rounds, **homes}.items()
        }
        endpoint = Endpoint(target.connection, target.model, Budget(target.max_queries, meters))
        path = folder / QUERIES_FILE
        url = read_record(path, QUERIES_FORMAT, lambda fields: fields["url"]) if path.exists() else None
        try:
            warnings = _check_unchanged(endpoint, max(samples, key=len), url, folder)
            url = target.model.url
            for warning in warnings:
                progress.step(f"Warning: {warning}")
            yield Session(endpoint, *samples, warnings)
        finally:
            budget = endpoint.budget
            totals = {"queries": budget.spent, "max_queries": budget.max_queries, "purposes": budget.counts}
            write_record(path, QUERIES_FORMAT, {"url": url, **totals})


def _check_unchanged(endpoint: Endpoint, witness: Sample, url: str | None, folder: Path) -> tuple[str, ...]:
    """Raises if the endpoint is not the one that the folder's answers came from. Returns any doubt."""
    same = witness.still_holds(endpoint, RESUMING) if len(witness) else True
    if same is False:
        raise InputError(
            f"{folder} holds a different run: {endpoint.model.name} no longer gives the answers that are "
            "stored there, so its model or defense has changed. Use another --out."
        )
    if same is None and url not in (None, endpoint.model.url):
        raise InputError(
            f"{folder} holds a run against another URL, and no query is left to check that this is the same "
            "model. Raise the budget, or use another --out."
        )
    return () if same else ("No query was left to check that the endpoint still answers as it did before.",)
