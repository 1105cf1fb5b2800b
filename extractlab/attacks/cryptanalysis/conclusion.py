"""The last check of the best copy, and what may be claimed for it."""

from extractlab.attacks.cryptanalysis import attempts
from extractlab.attacks.cryptanalysis.context import FINAL_CHECK_QUERIES, Context
from extractlab.attacks.cryptanalysis.network import Network
from extractlab.attacks.cryptanalysis.precision import CURVED, NOISY
from extractlab.attacks.cryptanalysis.result import INTERRUPTED, Extraction, Status
from extractlab.attacks.cryptanalysis.state import State
from extractlab.attacks.cryptanalysis.verification import EXACT_DISTANCE, Check

UNMODELLED = (NOISY, CURVED)


def fresh_check(context: Context, state: State) -> Check:
    """The check that chose the best copy would flatter it."""
    if state.best is not None and state.best.check.exact:
        return state.best.check  # it passed a trial first, and then this one
    context.progress("Checking the copy with fresh queries")
    copy = attempts.placed(_network(state), state)
    return attempts.check(context, copy, FINAL_CHECK_QUERIES, 0, (state.counters.round, 2)).check


def conclude(context: Context, state: State, obstacle: str | None, check: Check) -> Extraction:
    network, stages = _network(state), context.ledger.costs()
    status: Status = "exact" if check.exact else "approximate" if check.useful else "failed"
    reason, lost = _reason(check, obstacle), sum(each.queries for each in stages if each.name == INTERRUPTED)
    if lost and not check.exact and context.view.oracle.max_queries is not None:
        reason += f" Faults or restarts took {lost:,} of the budget, so an undisturbed run may get further."
    return Extraction(
        model=attempts.placed(network, state).export().cpu(),
        queries=context.view.oracle.queries,
        status=status,
        reason=reason,
        agreement=check.agreement,
        stages=stages,
        widths=tuple(len(layer) for layer in network.layers[:-1]),
        slope=network.slope,
        layers=state.best.origins if state.best else (),
        modelled=obstacle not in UNMODELLED,
    )


def _network(state: State) -> Network:
    return state.best.network if state.best else Network.constant(0, state.terrain.basis)


def _reason(check: Check, obstacle: str | None) -> str:
    sides = f"{EXACT_DISTANCE:.0e} either side of".replace("e-0", "e-")
    if check.exact:
        inputs, points = f"{check.inputs:,} random inputs", f"{check.points:,} boundary points"
        return f"No disagreement on {inputs}, nor at {sides} {points}."
    findings = [obstacle] if obstacle else []
    if not check.inputs:
        findings.append("no query was left to check the copy")
    elif check.flawless:
        findings.append("no disagreement was found, but too few points were checked to call the copy exact")
    else:
        found = f"the copy disagrees on {check.disagreements:,} of {check.inputs:,} random inputs"
        findings.append(
            found
            + (
                f", and at {sides} {check.misses:,} of {check.points:,} boundary points"
                if check.points
                else ""
            )
        )
    if check.inputs and not check.useful:
        findings.append(f"the most common label alone agrees on {check.commonest / check.inputs:.2%}")
    text = "; ".join(findings)
    return f"{text[0].upper()}{text[1:]}."
