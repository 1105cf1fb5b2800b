"""Holds a price list against --require. A requirement is met only where the attacks show that it is."""

from dataclasses import dataclass

from extractlab.analysis.price_list import PriceList
from extractlab.analysis.price_wording import COPIES, DOUBTS, attack_title, in_a_sentence
from extractlab.evaluation.further import untested
from extractlab.evaluation.goals import Goal
from extractlab.evaluation.prices import Doubt, doubt_about, readable

_MORE_EVIDENCE = {
    Doubt.NO_SKILL: "Check the model with `extractlab check`, or give more rows.",
    Doubt.FEW_ROWS: "Give more rows as --data.",
    Doubt.FEW_RANDOM_INPUTS: "Require a faithful copy instead, which a clone is too.",
}


@dataclass(frozen=True)
class Requirement:
    """One required price, as summary.json has it."""

    goal: str
    queries: int
    serving: str
    met: bool
    text: str


def requirements(prices: PriceList) -> list[Requirement]:
    found = []
    for goal, least in prices.required.items():
        cause = _why_unmet(prices, goal, least)
        shown = f"{_against(prices)}, no attack made {COPIES[goal]} with under {least:,} queries."
        text = f"--require {goal}={least} is {'not met' if cause else 'met'}: {cause or shown}"
        found.append(Requirement(goal.value, least, str(prices.judged), cause is None, text))
    return found


def _why_unmet(prices: PriceList, goal: Goal, least: int) -> str | None:
    """The cause and the next step, or None if no copy is cheaper and the attacks were enough to tell."""
    baseline, serving = prices.baseline, prices.judged
    if prices.has_failed:
        return "the audit failed, so it shows nothing. Fix that first."
    cheaper = [each for each in readable(prices.points, serving) if each.queries < least]
    if reached := [each.queries for each in cheaper if baseline.reaches(goal, each.scores)]:
        return (
            f"{_against(prices)}, an attack made {COPIES[goal]} with {min(reached):,} queries. "
            f"{_remedy(prices, goal, least)}"
        )
    if prices.gaps:
        return f"not every attack was run to its end. {prices.gaps[0]}"
    if prices.is_unchecked:
        return (
            "these answers are an earlier run's, and no query was left to check that the endpoint still "
            "gives them. Raise --max-queries, or use another --out."
        )
    # The rows' doubt about the useful score holds for every copy, however far short it fell.
    near = (
        each for each in cheaper if goal is Goal.USEFUL or not baseline.is_clearly_short(goal, each.scores)
    )
    if doubt := next(filter(None, (doubt_about(goal, each, baseline) for each in near)), None):
        more = _MORE_EVIDENCE[doubt] + " A larger --max-queries scores more of them." * prices.is_endpoint
        return f"the test rows cannot tell, since {DOUBTS[doubt]}. {more}"
    if short := untested(prices.points, serving, goal, least, baseline):
        end = min(each.below for each in short[0].crossings(goal, baseline))
        step = (
            f"Here they can be run to at most {prices.most_queries:,}, so require no more than that."
            if least > prices.most_queries
            else "Raise --max-queries, and the same command goes on."
        )
        title = attack_title(short[0].first.attack)
        return f'the attacks stopped short of it. "{title}" was tried only up to {end:,} queries. {step}'
    if goal is Goal.CLONE and (spots := [each for each in prices.blind_spots if each.voids_clone_limit]):
        return f"a cheaper attack is likely. {spots[0].text}"
    if goal is Goal.CLONE and (untried := prices.untried_extraction(serving) or least) < least:
        return (
            f"label-only extraction ran only against the model's top class, where it took {untried:,} "
            "queries. It may clone what is served with as few, so require no more than that."
        )
    return None


def _against(prices: PriceList) -> str:
    if prices.is_endpoint:
        return "against the endpoint as it is"
    return f"with {in_a_sentence(prices.judged)}"


def _remedy(prices: PriceList, goal: Goal, least: int) -> str:
    chosen = prices.recommendation.serving
    if prices.is_endpoint and (prices.price(chosen, goal).earliest or least) >= least:
        return "Deploy the recommended serving and audit the endpoint again, or require less."
    return "Require less, and protect the model with a limit on queries."
