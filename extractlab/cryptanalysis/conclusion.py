"""The last check of the best copy, and what may be claimed for it."""

from extractlab.cryptanalysis import attempts
from extractlab.cryptanalysis.context import FINAL_CHECK_QUERIES, Context
from extractlab.cryptanalysis.network import Network
from extractlab.cryptanalysis.precision import CURVED, NOISY
from extractlab.cryptanalysis.result import INTERRUPTED, Extraction, Status
from extractlab.cryptanalysis.state import State
from extractlab.cryptanalysis.verification import EXACT_DISTANCE, Check


def conclude(context: Context, state: State, obstacle: str | None) -> Extraction:
    """The check that chose the best copy would flatter it, so the one reported is fresh."""
    modelled = obstacle not in (NOISY, CURVED)
    constant = Network.constant(0, state.terrain.basis)
    network, origins = (state.best.network, state.best.origins) if state.best else (constant, ())
    copy = attempts.placed(network, state)
    if state.best is not None and state.best.check.exact:
        check = state.best.check  # it passed a trial first, and then this one
    else:
        context.progress("Checking the copy with fresh queries")
        check = attempts.check(context, copy, FINAL_CHECK_QUERIES, 0, (state.counters.round, 2)).check
        if state.best is not None and check.inputs < state.best.check.inputs:
            check = state.best.check  # an interruption took the queries that were kept for a fresh one
    if obstacle and (lost := sum(x.queries for x in context.ledger.costs() if x.name == INTERRUPTED)):
        obstacle += f"; interruptions lost {lost:,} queries, so an undisturbed run may get further"
    status: Status = "exact" if check.exact else "approximate" if check.useful else "failed"
    return Extraction(
        model=copy.export().cpu(),
        queries=context.view.oracle.queries,
        status=status,
        reason=_reason(check, obstacle),
        agreement=check.agreement,
        stages=context.ledger.costs(),
        widths=tuple(len(layer) for layer in network.layers[:-1]),
        slope=network.slope,
        layers=origins,
        modelled=modelled,
    )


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
