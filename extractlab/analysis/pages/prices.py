"""The first screen of an audit's page, and what the terminal and summary.json say of the same prices."""

from collections.abc import Iterable, Sequence
from typing import Any

from extractlab.analysis.findings import Findings, Page
from extractlab.analysis.linear_models import linear_warnings
from extractlab.analysis.pages.rendering import Summary, data_uri
from extractlab.analysis.price_figures import attack_figure, price_figure
from extractlab.analysis.price_files import agreement_for, summary_of
from extractlab.analysis.price_list import PriceList
from extractlab.analysis.price_wording import (
    COPIES,
    ENDINGS,
    FAILED,
    PriceWording,
    attack_title,
    serving_name,
)
from extractlab.analysis.requirements import requirements
from extractlab.analysis.wording import score_text
from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.attacks.fitting.attack import Fitting, LabelFitting
from extractlab.attacks.interface import AttackerHas
from extractlab.attacks.registry import ATTACKS
from extractlab.attacks.students.boundary import Boundary
from extractlab.attacks.students.linear import LinearOdds
from extractlab.attacks.students.linear_boundary import LinearBoundary
from extractlab.evaluation.curves import Serving
from extractlab.evaluation.goals import Goal
from extractlab.evaluation.prices import attack_curves, price_of

NO_PRICE_LIST = (
    "This report has no price list, and its query counts may be far above the cheapest attack's. Run the "
    "same audit again to add one."
)


def summarise(
    findings: Findings, prices: PriceList, warnings: Sequence[str], details: Iterable[str]
) -> Summary:
    """The top of the page. `details` are the terminal's paragraphs after those on the prices."""
    words, untested = _words(findings, prices), not_tested(findings, prices)
    harms = [f"Cost to honest clients. {each}" for each in words.harms()]
    paragraphs = (
        words.table(),
        " ".join(words.doubts()),
        words.advice_text(),
        f"The guard. {words.guard_gaps()} {words.false_alarms()}" if prices.guarded_servings else "",
        *harms,
        " ".join(["Not tested:", *untested]),
    )
    warnings = (*prices.missing, *linear_warnings(prices.points, prices.baseline), *warnings)
    in_brief = tuple(filter(None, (*paragraphs, *details)))
    if prices.has_failed:  # its other figures would only look like good news
        in_brief = (words.advice_text(),)
    return Summary(words.headline(), warnings, in_brief, summary_of(words, warnings, untested))


def page_values(findings: Findings) -> dict[str, Any]:
    """What the templates prices.html and price_details.html read."""
    if (prices := findings.price_list) is None:
        return {"prices": None}
    return {
        "prices": prices,
        "words": _words(findings, prices),
        "goals": list(Goal),
        "copies": COPIES,
        "failed": FAILED,
        "requirements": requirements(prices),
        "not_tested": not_tested(findings, prices),
        "price_figure": data_uri(price_figure(prices)),
        "attack_figure": data_uri(attack_figure(prices, prices.servings[0])),
        "attack_prices": [
            (
                curve.first,
                [price_of(curve.points, curve.first.serving, goal, prices.baseline) for goal in Goal],
                f"{curve.end:,}, {ENDINGS[curve.ending(prices.baseline)]}",
            )
            for curve in attack_curves(prices.points)
        ],
        "watched": [curve.points[-1] for curve in attack_curves(prices.points) if curve.points[-1].guard],
        "serving_name": serving_name,
        "attack_title": attack_title,
        "agreement_for": agreement_for,
        "score_text": score_text,
    }


def sweep_values(findings: Findings) -> dict[str, Any]:
    """What sweep_prices.html reads. One budget makes no curve."""
    rising = len({each.max_queries for each in findings.results}) > 1
    return page_values(findings) if rising else {"prices": None}


def not_tested(findings: Findings, prices: PriceList) -> list[str]:
    """The attackers who may pay less, in plain words."""
    found = [f"Thieves with more than {prices.rows:,} real rows like yours, or with true labels."]
    if not any(point.attacker_has is AttackerHas.NOTHING for point in prices.points):
        found.append("Thieves without data, since made-up inputs were not answered.")
    attacks = {point.attack for point in prices.points}
    fitted = attacks & {Fitting.name, LabelFitting.name}
    if Serving.PROBABILITIES in prices.servings and Fitting.name not in fitted:
        found.append("Solving for the model's weights from its probabilities, which ADS-C does not stop.")
    if not (fitted or ((copy := findings.copies.get(Cryptanalysis.name)) and copy.modelled)):
        found.append("Working out this model's weights from its labels.")
    if fitted:
        found.append("Luckier runs of the attack that solves for the weights: it ran once.")
    classes = max((seen.classes for point in prices.points if (seen := point.scores.agreement)), default=0)
    if Serving.ADS_C in prices.servings and Fitting.name in fitted and classes == 2:
        found.append("Solving for the weights through ADS-C: our attack on it needs three classes or more.")
    if Boundary.name in attacks and not attacks & {LinearBoundary.name, LinearOdds.name}:
        found.append("Cloning it from about ten labels for each weight, which works if it is linear.")
    undone = any(name in ATTACKS and ATTACKS[name].adaptive for name in attacks) and not prices.is_endpoint
    if Serving.ADS_C in prices.servings and not (findings.thorough or undone):
        found.append("Thieves who train to undo ADS-C. A thorough audit of the model's file adds them.")
    if prices.guard is None and findings.page is Page.ENDPOINT:
        found.append("The guard. An audit of the model's file prices it.")
    return [*found, "A better attack pays less, so no price here is a guarantee."]


def _words(findings: Findings, prices: PriceList) -> PriceWording:
    return PriceWording(prices, "this endpoint" if findings.page is Page.ENDPOINT else "this model")
