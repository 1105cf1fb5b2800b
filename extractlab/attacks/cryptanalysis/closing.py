"""After the last round: making the best copy of what was found, and keeping it for a later run.

A resumed run goes on from the last round, whose state must not hold this copy: a good student would end
the search early. But its queries are spent, so that run may be unable to make one as good.
"""

from dataclasses import replace
from pathlib import Path

from extractlab.attacks.cryptanalysis import attempts, rounds
from extractlab.attacks.cryptanalysis.checkpoint import CLOSED_FILE, load_state, save_state
from extractlab.attacks.cryptanalysis.conclusion import UNMODELLED, conclude, fresh_check
from extractlab.attacks.cryptanalysis.context import FINAL_CHECK_QUERIES, Context
from extractlab.attacks.cryptanalysis.descent import BROAD
from extractlab.attacks.cryptanalysis.geometry import Geometry
from extractlab.attacks.cryptanalysis.ledger import Ledger
from extractlab.attacks.cryptanalysis.result import Extraction
from extractlab.attacks.cryptanalysis.state import Attempt, State

GOOD_ENOUGH = 0.9995  # below this agreement, the copy is given more neurons
TAIL_REACH = 0.998  # ... below this, a tail is trained on the layers that are whole
POOR = 0.97  # ... and below this, a copy on labels alone
PROMISING = 0.4  # the share of the segments that geometry reproduces
AMPLE_QUERIES = 600_000


def close(context: Context, state: State, geometry: Geometry) -> State:
    if state.agreement < GOOD_ENOUGH and geometry.levels:
        closing = geometry
        if geometry.head is None or geometry.levels[-1].coverage < BROAD:
            closing = rounds.read(context, replace(state, memos=geometry.memos), True)
            closing = closing if closing.head is not None else closing.rough or geometry
        promising = closing.fit >= PROMISING or _can_gamble(context)
        if closing.head is not None and closing.score != state.counters.attempted and promising:
            state = attempts.from_geometry(context, state, closing)
    promising = state.agreement >= POOR or _can_gamble(context)
    if state.best is not None and not context.view.oracle.cut_off and promising:
        state = attempts.by_growth(context, state, GOOD_ENOUGH)
    if state.agreement < (TAIL_REACH if geometry.whole_levels(attempts.SOLID) else POOR):
        trained = attempts.from_labels(context, state, geometry)
        if gives_way(state.agreement, trained.agreement):
            state = trained
    return state


def _can_gamble(context: Context) -> bool:
    """Fitting a poor start seldom ends well, so it must not take the queries that training would need."""
    return context.spare(context.check_reserve, AMPLE_QUERIES) == AMPLE_QUERIES


def gives_way(fitted: float, trained: float) -> bool:
    """By their agreements. A fitted copy has more of the victim's rows, so if it is good, a trained one must
    be clearly better."""
    return fitted < POOR or 1 - trained < attempts.GROWTH_GAIN * (1 - fitted)


def finish(context: Context, state: State, obstacle: str | None, folder: Path | None) -> Extraction:
    """Conclude with this run's copy, or with a better one from `folder` and what that cost."""
    if folder is None:
        return conclude(context, state, obstacle, fresh_check(context, state))
    path, check = folder / CLOSED_FILE, None
    earlier = load_state(path, context.view.frame)
    if earlier and earlier.state.best and _error(earlier.state) < _error(state):
        context = replace(context, ledger=Ledger(context.view.oracle, earlier.costs))
        state, obstacle = earlier.state, earlier.obstacle if earlier.obstacle in UNMODELLED else obstacle
        stored = earlier.state.best.check
        if context.spare(0, FINAL_CHECK_QUERIES) <= stored.inputs + 2 * stored.points:
            check = stored  # what is left buys no larger one
    elif state.best:
        _keep(path, context, state, state.best, obstacle)
    check = check or fresh_check(context, state)
    if state.best and check.inputs >= state.best.check.inputs:
        _keep(path, context, state, replace(state.best, check=check), obstacle)
    return conclude(context, state, obstacle, check)


def _keep(path: Path, context: Context, state: State, best: Attempt, obstacle: str | None) -> None:
    bare = replace(State.initial(state.terrain, False), best=best, counters=state.counters)
    save_state(path, bare, context.ledger.costs(), obstacle)


def _error(state: State) -> float:
    """The expected share of wrong labels, so that a small check cannot win by luck."""
    if state.best is None:
        return 1.0
    check = state.best.check
    return 0.0 if check.exact else (check.disagreements + 1) / (check.inputs + 1)
