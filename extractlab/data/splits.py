"""Who gets which rows. Evaluation is disjoint from the rest, which overlap as in the ADS-C paper."""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.data.dataset import Dataset
from extractlab.errors import InputError
from extractlab.seeds import generator

EVALUATION_SHARE = 0.25
HOLDOUT_SHARE = 0.1  # of the pool, as in the paper
MIN_ROWS = 40  # leaves ten rows to evaluate on, and three for the holdout gradient
# Each of some fifty students trains on the pool, so these bound the time of an audit on a large file.
MAX_EVALUATION_ROWS = 10_000
MAX_POOL_ROWS = 20_000


@dataclass(frozen=True)
class Splits:
    evaluation: Dataset  # scores the victim and every copy, and is used for nothing else
    pool: Dataset  # the attackers' queries, without the labels; also trains the demo victim
    proxy: Dataset  # the part of the pool that trains the defender's proxy
    holdout: Dataset  # the rest of the pool, for the proxy's gradient


def split(data: Dataset, seed: int) -> Splits:
    """Shuffle and divide the rows. The result depends on `seed` and the number of rows alone."""
    if len(data) < MIN_ROWS:
        raise InputError(f"{data.name} has {len(data)} rows, and an audit needs at least {MIN_ROWS}.")
    evaluation, pool = split_rows(len(data), seed)
    holdout_rows = round(HOLDOUT_SHARE * len(pool))
    return Splits(
        evaluation=data.take(evaluation),
        pool=data.take(pool),
        proxy=data.take(pool[holdout_rows:]),
        holdout=data.take(pool[:holdout_rows]),
    )


def split_rows(rows: int, seed: int) -> tuple[Tensor, Tensor]:
    """The indices of the evaluation rows, and of the pool."""
    order = torch.randperm(rows, generator=generator(seed, "splits"))
    evaluation_rows = min(round(EVALUATION_SHARE * rows), MAX_EVALUATION_ROWS)
    return order[:evaluation_rows], order[evaluation_rows:][:MAX_POOL_ROWS]
