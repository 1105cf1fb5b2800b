"""The bundle that an audit leaves for its recommendation, and the commands that deploy it."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from extractlab.analysis.findings import Findings
from extractlab.analysis.price_wording import in_a_sentence
from extractlab.defenses.composition import DEFAULT_FLOOR
from extractlab.defenses.guard.buckets import GuardMode
from extractlab.defenses.manifest import Advice, Origin
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import Penalty
from extractlab.defenses.serving import Reveals, Serving, has_guard, unguarded
from extractlab.errors import InputError
from extractlab.workflows.bundling import (
    Protection,
    earlier_bundle,
    leave_bundle,
    make_bundle,
    origin_of,
    with_guard,
)
from extractlab.workflows.subject import Subject

BUNDLE_FOLDER = "bundle"


def with_bundle(
    findings: Findings, subject: Subject, servings: Sequence[Serving], penalty: Penalty, folder: Path
) -> Findings:
    """Write the recommended bundle, and return the findings with where it is, or why there is none."""
    prices = findings.price_list
    assert prices is not None
    chosen = prices.recommendation
    (serving,) = (each for each in servings if each.name == unguarded(chosen.serving))
    # The bundle lowers ADS-C's floor for its own guard, as `defend` does.
    defense = (
        serving.defense
        if "floor" not in serving.defense.changed_settings
        else serving.defense.with_settings(floor=DEFAULT_FLOOR)
    )
    protection = Protection(defense, labels_only=serving.reveals is not Reveals.PROBABILITIES)
    origin = origin_of(subject, protection, findings.seed)
    advice = Advice(
        guard=GuardMode.SUSPEND if has_guard(chosen.serving) else GuardMode.ALERT, limit=chosen.limit
    )
    try:
        path = _place(folder, serving.name, subject, origin, advice)
        if (bundle := earlier_bundle(path, origin, subject.victim)) is None:
            bundle = with_guard(make_bundle(subject, protection, penalty, origin), subject, fixed_floor=False)
            if advice.guard is GuardMode.SUSPEND and bundle.guard and bundle.guard.obstacle:
                raise InputError(f"The guard cannot meter its boundary: {bundle.guard.obstacle}.")
            bundle = leave_bundle(replace(bundle, advice=advice), path, subject)
    except InputError as error:  # the audit's findings hold without it
        return replace(findings, bundle=f"This audit left no bundle to serve. {error}")
    serves = in_a_sentence(serving.name) if defense == UNDEFENDED else bundle.defense.description
    guard = "suspends" if advice.guard is GuardMode.SUSPEND else "reports"
    text = (
        f"The recommended bundle is in {path}, and serves {serves}. Give each customer one key, and host it. "
        f"The guard then {guard} a key that trips it.\n"
        f"    extractlab keys add customer-1 --budget {advice.limit or 'unlimited'}\n"
        f"    extractlab serve {shlex.quote(str(path))} --keys keys.txt"
    )
    return replace(findings, bundle=text, price_list=replace(prices, bundles={serving.name: path.name}))


def _place(folder: Path, serving: str, subject: Subject, origin: Origin, advice: Advice) -> Path:
    """The folder that holds this very bundle, or else a free one. Another bundle may be in use."""
    beside = f"{BUNDLE_FOLDER}-{serving}"
    names = chain((BUNDLE_FOLDER, beside), (f"{beside}-{number}" for number in count(2)))

    def suits(path: Path) -> bool:
        with suppress(InputError):
            bundle = earlier_bundle(path, origin, subject.victim)
            return bundle is None or bundle.advice == advice
        return not path.exists()

    return next(filter(suits, (folder / name for name in names)))
