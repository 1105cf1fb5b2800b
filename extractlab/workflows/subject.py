"""The victim of a sweep, with the data and the bounds that go with it."""

from dataclasses import dataclass

from torch import Tensor

from extractlab.analysis.scoring import Box, inside
from extractlab.data.dataset import Data, Dataset
from extractlab.data.loading import load_dataset, load_digits
from extractlab.data.splits import apart, split_rows
from extractlab.models.options import AS_STORED
from extractlab.models.synthetic import balanced
from extractlab.models.victim import Victim, train_demo_victim
from extractlab.tune.extraction_spec import VictimSpec
from extractlab.workflows.copying import check_bounds
from extractlab.workflows.folder import Identity, content_hash
from extractlab.workflows.models import open_model
from extractlab.workflows.opening import open_for_sweep


@dataclass(frozen=True)
class Subject:
    """What all the trials of a sweep share."""

    victim: Victim
    examples: Tensor | None  # (n, d): they set the centre and scale of every attacker's queries
    held_out: Dataset | None  # only rows within the bounds
    bounds: Box | None
    seed: int  # of the random inputs, which are the same for every copy
    identity: Identity


def load_subject(spec: VictimSpec) -> Subject:
    data = load_digits() if spec.demo else load_dataset(spec.data) if spec.data else None
    victim = pool = held_out = None
    if spec.balanced:
        victim = Victim(balanced(spec.balanced, spec.seed, persistent=spec.persistent), "a balanced network")
    elif spec.model and data:
        victim, matched = open_for_sweep(spec.model, Data(data))
        data = matched.rows
    elif spec.model:
        victim = open_model(spec.model, AS_STORED, None)
    if data:
        held_out, pool = map(data.take, split_rows(len(data), spec.seed))
        pool = pool.take(apart(pool.x, held_out.x))
        held_out = held_out.take(inside(held_out.x, spec.bounds))
        victim = victim or train_demo_victim(pool.x, pool.y, int(data.y.max()) + 1, spec.seed)
    assert victim
    check_bounds(spec.bounds, victim)
    identity: Identity = {
        "model": victim.fingerprint,
        "data": content_hash([data.x, data.y]) if data else None,
        "bounds": spec.bounds and list(spec.bounds),
        "seed": spec.seed,
    }
    return Subject(victim, pool.x if pool else None, held_out or None, spec.bounds, spec.seed, identity)
