"""The end of an extraction: the last check of the best copy, and what may be claimed for it.

That copy is kept in a file of its own. A resumed run goes on from the last round, whose state must not hold
it, since a good student would end the rounds early. But its queries are spent, so that run may be unable to
make one as good.
"""

from dataclasses import replace
from pathlib import Path

from extractlab.attacks.costs import CostCounter
from extractlab.attacks.cryptanalysis.checkpoint import BEST_COPY_FILE, load_state, save_state
from extractlab.attacks.cryptanalysis.context import ExtractionContext
from extractlab.attacks.cryptanalysis.reconstruction import attempts
from extractlab.attacks.cryptanalysis.reconstruction.network import SubspaceNetwork
from extractlab.attacks.cryptanalysis.reconstruction.verification import AgreementCheck
from extractlab.attacks.cryptanalysis.state import CheckedNetwork, ExtractionState
from extractlab.attacks.cryptanalysis.stopping import UNMODELLED, EarlyStop, EndReason
from extractlab.attacks.recovery import INTERRUPTED, Extraction, Status

SENTENCES = {
    EndReason.SMALL_BUDGET: "the query budget is too small for geometry as well as a student",
    EndReason.CONSTANT_ORACLE: "the oracle gave the same label to every input, near and far",
    EndReason.NOISY_BOUNDARY: "the oracle's answers near the boundary are noisy",
    EndReason.CURVED_BOUNDARY: (
        "the boundary is curved, so the victim is not a ReLU network of a size that can be read"
    ),
    EndReason.OUT_OF_QUERIES: "the query budget ran out",
    EndReason.TOO_WIDE: "the network is too wide for the dual points that fit in memory",
    EndReason.TOO_MANY_INPUTS: "geometry takes up to {limit:,} inputs, so the copy is a student",
    EndReason.TOO_MANY_NEURONS: (
        "geometry takes up to {limit:,} neurons in the first layer, so the copy is a student"
    ),
    EndReason.TOO_MANY_WEIGHTS: "a copy with over {limit:,} weights is not refined to the oracle's precision",
    EndReason.ROUGH_SUBSPACE: (
        "a first layer of over {limit:,} neurons is not refined to the oracle's precision"
    ),
    EndReason.LOW_PRECISION: "the oracle resolves its boundary only to {noise:.0e} of the data's spread",
    EndReason.RARE_NEURONS: "some rarely switching neurons were not pinned down",
    EndReason.PERSISTENT_NEURONS: (
        "geometry stopped after hidden layer {layer}, which has neurons that were never seen to switch"
    ),
    EndReason.INCOMPLETE_LAYER: "geometry stopped in hidden layer {layer}",
}


def conclude(
    context: ExtractionContext, state: ExtractionState, stop: EarlyStop | None, folder: Path | None
) -> Extraction:
    """Check and return this run's copy, or a better one from `folder` with what that cost."""
    if folder is None:
        return _extraction(context, state, stop, _fresh_check(context, state))
    path, check = folder / BEST_COPY_FILE, None
    earlier = load_state(path, context.view.frame)
    affordable = context.spare(0, context.settings.reserves.final_check_queries)
    if earlier and earlier.state.best and _is_kept(earlier.state, state, affordable):
        context = replace(context, costs=CostCounter(context.view.oracle, earlier.costs))
        state, stored = earlier.state, earlier.state.best.check
        if earlier.end_reason is not None and earlier.end_reason in UNMODELLED:
            stop = EarlyStop(earlier.end_reason)
        if affordable <= stored.inputs + 2 * stored.points:
            check = stored  # what is left buys no larger one
    elif state.best:
        _keep(path, context, state, state.best, stop)
    check = check or _fresh_check(context, state)
    if state.best and check.inputs >= state.best.check.inputs:
        _keep(path, context, state, replace(state.best, check=check), stop)
    return _extraction(context, state, stop, check)


def _is_kept(earlier: ExtractionState, state: ExtractionState, affordable: int) -> bool:
    """Whether the `earlier` run's copy stands: it is better, or no query is left to show that this one is."""
    assert earlier.best is not None
    if state.best is not None and state.best.check.exact:
        return False
    return _error(earlier) < _error(state) or affordable < earlier.best.check.inputs // 2


def _keep(
    path: Path,
    context: ExtractionContext,
    state: ExtractionState,
    best: CheckedNetwork,
    stop: EarlyStop | None,
) -> None:
    bare = replace(ExtractionState.initial(state.space, False), best=best, counters=state.counters)
    save_state(path, bare, context.costs.totals(), stop.reason if stop else None)


def _error(state: ExtractionState) -> float:
    """The best copy's expected share of wrong labels, so that a small check cannot win by luck."""
    if state.best is None:
        return 1.0
    check = state.best.check
    return 0.0 if check.exact else (check.disagreements + 1) / (check.inputs + 1)


def _fresh_check(context: ExtractionContext, state: ExtractionState) -> AgreementCheck:
    """Check the best copy on new queries, since the check that chose it would flatter it."""
    if state.best is not None and state.best.check.exact:
        return state.best.check  # chance cannot make a copy pass so large a check
    context.progress("Checking the copy with fresh queries")
    copy, queries = state.placed(_network(state)), context.settings.reserves.final_check_queries
    return attempts.check(context, copy, queries, 0, (state.counters.round, 2)).check


def _extraction(
    context: ExtractionContext, state: ExtractionState, stop: EarlyStop | None, check: AgreementCheck
) -> Extraction:
    network, stages = _network(state), context.costs.totals()
    status: Status = "exact" if check.exact else "approximate" if check.useful else "failed"
    reason, lost = _reason(check, stop), sum(each.queries for each in stages if each.name == INTERRUPTED)
    if lost and not check.exact and context.view.oracle.max_queries is not None:
        reason += f" Faults or restarts took {lost:,} of the budget, so an undisturbed run may get further."
    return Extraction(
        model=state.placed(network).export().cpu(),
        queries=context.view.oracle.queries,
        status=status,
        reason=reason,
        agreement=check.agreement,
        stages=stages,
        widths=tuple(len(layer) for layer in network.layers[:-1]),
        slope=network.slope,
        layers=state.best.origins if state.best else (),
        modelled=stop is None or stop.reason not in UNMODELLED,
    )


def _network(state: ExtractionState) -> SubspaceNetwork:
    return state.best.network if state.best else SubspaceNetwork.constant(0, state.space.basis)


def _reason(check: AgreementCheck, stop: EarlyStop | None) -> str:
    """The sentence that tells the user what stopped the attack, and what the check found."""
    close = f"{check.points:,} inputs very close to its decision boundary"
    if check.exact:
        return f"No disagreement on {check.inputs:,} random inputs, nor on {close}."
    clauses = (
        [SENTENCES[stop.reason].format(layer=stop.layer, noise=stop.noise, limit=stop.limit)] if stop else []
    )
    if not check.inputs:
        clauses.append("no query was left to check the copy")
    elif check.flawless:
        clauses.append("no disagreement was found, but too few points were checked to call the copy exact")
    else:
        found = f"the copy disagrees on {check.disagreements:,} of {check.inputs:,} random inputs"
        clauses.append(found + (f", and on {check.misses:,} of {close}" if check.points else ""))
    if check.inputs and not check.useful:
        clauses.append(f"the most common label alone agrees on {check.commonest / check.inputs:.2%}")
    text = "; ".join(clauses)
    return f"{text[0].upper()}{text[1:]}."
