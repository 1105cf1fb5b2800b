"""The guard's signals for tables: how soon they flag made-up rows and single-cell searches, and honest keys.

Give a model and a table of its labelled rows. The guard is calibrated on half of them. Every client sends
requests of 100 rows. Honest ones draw a million rows from the other half, all classes or one alone, each row
once before any is repeated.
"""

import argparse
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from extractlab.defenses.bundle import Bundle
from extractlab.defenses.guard.buckets import GuardSignal
from extractlab.defenses.guard.calibration import calibrate_guard
from extractlab.defenses.guard.detectors import Guard
from extractlab.defenses.guard.watch import GuardWatch
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.rows.columns import ColumnType
from extractlab.rows.tables import Table
from extractlab.seeds import generator
from extractlab.workflows.opening import Sources, open_sources

REQUEST, HONEST_ROWS, MADE_UP_ROWS, TARGET_ROWS = 100, 1_000_000, 3000, 200
SIGNALS = (GuardSignal.UNLIKE, GuardSignal.ONE_CELL)


def flagged(guard: Guard, x: Tensor) -> dict[GuardSignal, int]:
    """The rows that were sent when each signal first tripped."""
    watch = GuardWatch(guard)
    for request in x.split(REQUEST):
        watch.read(request, torch.full((len(request),), torch.inf))
    return dict(watch.tally.caught or ())


def clients(table: Table, pool: Tensor, others: Tensor, labels: Tensor) -> Iterator[tuple[str, Tensor]]:
    source, width = generator(0, "clients"), pool.shape[1]

    def drawn(x: Tensor) -> Tensor:
        return torch.cat([x[torch.randperm(len(x), generator=source)] for _ in range(0, HONEST_ROWS, len(x))])

    yield "Gaussian rows", table.sample(MADE_UP_ROWS, width, pool, source)
    huge, number = (
        others[:MADE_UP_ROWS].clone(),
        table.are(ColumnType.NUMBER, ColumnType.INTEGER).long().argmax(),
    )
    huge[:, number] = 1e6 * pool[:, number].nanmean()
    yield "Real rows with one huge number", huge
    yield "Each cell from another row", pool.gather(0, torch.randint(len(pool), huge.shape, generator=source))
    walk = others[:REQUEST].repeat(MADE_UP_ROWS // REQUEST, 1, 1)
    for step in range(1, len(walk)):
        walk[step:, :, step % width] = pool[step * REQUEST :][:REQUEST, step % width]
    yield "100 searches that change one cell at a time", walk.flatten(0, 1)
    yield "Honest", drawn(others)
    for label in labels.unique():
        yield f"Honest, class {int(label)} alone", drawn(others[labels == label])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--data", "--target"):
        parser.add_argument(flag, required=True)
    arguments = parser.parse_args()
    victim, data = open_sources(Sources(arguments.model, arguments.data, arguments.target))
    assert data is not None and isinstance(victim.inputs, Table)
    own, others = data.rows.x[torch.randperm(len(data.rows), generator=generator(0, "halves"))].chunk(2)
    held_out, pool = own.tensor_split([len(own) // 4])
    guard, passed = calibrate_guard(Bundle(victim, UNDEFENDED, None), held_out, pool), True
    print("| Client | `unlike_data` after | `one_cell` after |\n|---|---|---|")
    for name, x in clients(victim.inputs, pool, others, victim.labels(others)):
        found = flagged(guard, x)
        print(
            f"| {name} | {' | '.join(f'{found[each]:,}' if each in found else 'Never' for each in SIGNALS)} |"
        )
        if name.startswith("Honest"):
            passed &= not found
        elif name.startswith("Gaussian"):
            passed &= found.get(GuardSignal.UNLIKE, MADE_UP_ROWS) <= TARGET_ROWS
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
