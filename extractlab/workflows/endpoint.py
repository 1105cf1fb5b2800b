"""What `extract --url` and `audit --url` share: finding the endpoint's model, and what the attacker knows."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.attacks.cryptanalysis.settings import SubspaceSettings
from extractlab.attacks.interface import Family, Knowledge
from extractlab.attacks.registry import ATTACKS
from extractlab.data.dataset import Data
from extractlab.data.loading import load_data
from extractlab.data.table_matching import match_table, require_numbers
from extractlab.errors import InputError
from extractlab.evaluation.trials import ROUNDS_FOLDER, Experiment
from extractlab.models.formats.interface import TableInput
from extractlab.models.options import ModelOptions
from extractlab.progress import Progress
from extractlab.targets.endpoint.address import parse_address, read_key
from extractlab.targets.endpoint.http import Connection
from extractlab.targets.endpoint.metadata import RemoteModel, discover
from extractlab.targets.endpoint.session import TRAINING, Samples, Session, open_session
from extractlab.targets.endpoint.target import EndpointTarget
from extractlab.workflows.arguments import AttackOptions
from extractlab.workflows.folder import Identity, content_hash, default_folder
from extractlab.workflows.opening import Sources

MOST_FEATURES = SubspaceSettings.most_inputs  # of the label-only attack


@dataclass(frozen=True)
class Remote:
    """The endpoint as the user named it."""

    url: str
    rate_limit: float | None = None  # rows a second


@dataclass(frozen=True)
class OpenEndpoint:
    """An endpoint whose model is known, and to which no row has been sent."""

    connection: Connection
    model: RemoteModel
    data: Data | None
    max_queries: int

    def identity(self, command: str, seed: int) -> Identity:
        """The run's identity, without the URL, since a server may move. A session compares its answers."""
        model, parts = self.model, self.data.parts if self.data else ()
        # Run folders hold the hash of exactly this text.
        tensor = "Input(name={0.name!r}, datatype={0.datatype!r}, shape={0.shape!r}, batched={0.batched!r})"
        described = f"({tensor.format(model.input)}, {model.class_names!r}, {model.feature_names!r})"
        return {
            "command": command,
            "endpoint": content_hash((), described),
            "data": content_hash(column for part in parts for column in (part.x, part.y)) if parts else None,
            "seed": seed,
        }

    def default_folder(self, identity: Identity) -> Path:
        return default_folder(identity | {"url": self.model.url})

    @contextmanager
    def session(
        self, folder: Path, extraction: Path, samples: Samples, progress: Progress
    ) -> Iterator[Session]:
        """Go on from the counts in `folder`, and from the label-only attack's in its folder `extraction`."""
        attacks = (
            kind() for kind in ATTACKS.values() if kind.makes_inputs() or kind.family is Family.EXTRACTION
        )
        homes: dict[str, Path | None] = dict.fromkeys(attack.purpose for attack in attacks)
        homes[Cryptanalysis().purpose] = extraction / ROUNDS_FOLDER
        with open_session(self.connection, self.model, self.max_queries, folder, samples, homes) as session:
            for warning in session.warnings:
                progress.step(f"Warning: {warning}")
            yield session


@contextmanager
def open_endpoint(
    remote: Remote, sources: Sources, options: AttackOptions, *, labelled: bool
) -> Iterator[OpenEndpoint]:
    """Find the model, and check all that can be checked without a query."""
    if sources.model is not None or sources.options != ModelOptions(size=sources.options.size):
        raise InputError("Give --url without --model, and without the options that say how to read a model.")
    if options.max_queries is None:
        raise InputError("--url needs --max-queries: the most rows that may be sent to the endpoint.")
    if remote.rate_limit is not None and not 0 < remote.rate_limit < math.inf:
        raise InputError("--rate-limit must be a number of rows a second above 0.")
    if sources.data is None and sources.target is not None:
        raise InputError("--target names a column of --data. Give both.")
    with closing(Connection(parse_address(remote.url), read_key(), remote.rate_limit)) as connection:
        data = (
            None
            if sources.data is None
            else load_data(sources.data, sources.target, labelled=labelled, resize=sources.options.size)
        )
        model = discover(connection, None if data is None else data.rows.shape or (data.rows.x.shape[1],))
        data = data and _matched(data, model)
        if data and model.input.schema:  # which may have further categories
            assert data.rows.table is not None
            model = replace(model, input=replace(model.input, schema=data.rows.table.schema))
        yield OpenEndpoint(connection, model, data, options.max_queries)


def _matched(data: Data, model: RemoteModel) -> Data:
    if schema := model.input.schema:
        lists = {k: each.categories for k, each in enumerate(schema.columns) if each.is_category}
        data = match_table(data, schema.names, TableInput(lists, always=True))
    else:
        data = match_table(data, model.feature_names, None)
        require_numbers(
            data,
            f"{model.name} takes one tensor of numbers. Fill in and encode these as its clients do.",
        )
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


def knowledge_of(session: Session, options: AttackOptions) -> Knowledge:
    """What an attacker has once the samples are bought. The number of classes is left to the answers."""
    pool = session.samples.pool
    return Knowledge(
        session.endpoint.model.input_dim,
        classes=0,
        rows=pool.x,
        examples=pool.rows,
        bounds=options.bounds,
    )


def with_fallback(target: EndpointTarget, knowledge: Knowledge, *overheads: str) -> Experiment:
    """The experiment of an extraction that pays for the training rows, to fall back on their student.

    The rows that were sent for `overheads` are reported among its stages too.
    """
    samples = target.session.samples
    answered = tuple((sample.x, sample.labels) for sample in (samples.pool, samples.spare))
    return Experiment(
        replace(target, overheads=(TRAINING, *overheads)), replace(knowledge, answered=answered)
    )
