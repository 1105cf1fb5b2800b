"""The bundle that an audit leaves for its recommendation, and the commands that deploy it."""

import shlex
from dataclasses import replace
from pathlib import Path

from extractlab.analysis.findings import Findings
from extractlab.analysis.price_list import PriceList
from extractlab.analysis.price_wording import serving_name
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import Penalty
from extractlab.errors import InputError
from extractlab.evaluation.curves import Serving, has_guard, unguarded
from extractlab.workflows.bundling import Protection, earlier_bundle, leave_bundle, origin_of
from extractlab.workflows.subject import Subject

BUNDLE_FOLDER = "bundle"


def with_bundle(findings: Findings, subject: Subject, penalty: Penalty, folder: Path) -> Findings:
    """Write the recommended bundle, and return the findings with where it is, or why there is none.

    A bundle that an earlier run left with another recommendation may be in use, so a new one goes beside.
    """
    prices = findings.price_list
    assert prices is not None
    serving, guard, cause = (
        unguarded(prices.recommendation.serving),
        has_guard(prices.recommendation.serving),
        "",
    )
    defense = AdsC(strength=prices.strength) if serving == Serving.ADS_C and prices.strength else UNDEFENDED
    protection = Protection(defense, labels_only=serving == Serving.LABELS)
    origin = origin_of(subject, protection, findings.seed)
    for path in (folder / BUNDLE_FOLDER, folder / f"{BUNDLE_FOLDER}-{serving}"):
        try:
            bundle = earlier_bundle(path, origin, subject.victim)
            bundle = bundle or leave_bundle(path, subject, protection, penalty, origin)
        except InputError as error:  # the audit's findings hold without it
            cause = cause or str(error)
            continue
        if guard and not (bundle.guard and bundle.guard.unit):
            cause = cause or f"The bundle in {path} has no guard. Remove it, and run the audit again."
            continue
        serves = serving_name(serving).lower() if defense == UNDEFENDED else defense.description
        text = f"The recommended bundle is in {path}, and serves {serves}. {_hosting(path, prices)}"
        return replace(findings, bundle=text, price_list=replace(prices, bundle=path.name))
    return replace(findings, bundle=f"This audit left no bundle to serve. {cause}")


def _hosting(bundle: Path, prices: PriceList) -> str:
    serve, chosen = f"extractlab serve {shlex.quote(str(bundle))}", prices.recommendation
    if not has_guard(chosen.serving):
        return f"Host it, with --keys for the query budget: {serve}"
    budget = f" --budget {chosen.limit}" if chosen.limit else ""
    return (
        f"Give each client a key: extractlab keys add NAME{budget}. Then host it with the guard: "
        f"{serve} --keys keys.txt --guard suspend"
    )
