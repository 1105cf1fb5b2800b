"""The price list in words that need no knowledge of machine learning."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from extractlab.analysis.price_list import PriceList
from extractlab.analysis.wording import percent, score_text
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses.registry import DEFENSES
from extractlab.defenses.serving import AS_IT_IS, DECISION, LABELS, has_guard, unguarded
from extractlab.evaluation.goals import CLONE_AGREEMENT, FAITHFUL_AGREEMENT, Goal
from extractlab.evaluation.prices import Doubt, Ending, Price, rounded_down
from extractlab.evaluation.runs import Point

COPIES = {Goal.USEFUL: "a useful copy", Goal.FAITHFUL: "a faithful copy", Goal.CLONE: "a clone"}
_UNDEFENDED = {
    AS_IT_IS.name: ("Probabilities", "the answers as they are"),
    DECISION.name: ("Decisions only", "the class that your threshold gives"),
    LABELS.name: ("Labels only", "the top class alone"),
}
DOUBTS = {
    Doubt.NO_SKILL: "the model is not clearly better than always giving the same answer",
    Doubt.FEW_ROWS: "there are too few test rows, or too few of a rare class",
    Doubt.FEW_RANDOM_INPUTS: "the model gives some class on too few of the made-up test inputs",
}
ENDINGS = {
    Ending.GOAL: "at the last goal",
    Ending.STOPPED_RISING: "had stopped rising",
    Ending.BUDGET: "still rising at its budget",
}
NAMED_CLASSES = 3
FAILED = "This audit failed: no attacker did clearly better than always giving the same answer"


@dataclass(frozen=True)
class PriceCell:
    """One price, as a table shows it."""

    main: str
    money: str = ""
    lines: tuple[str, ...] = ()


def serving_name(serving: str) -> str:
    """Its title. In a sweep, and once the package that added a defense is gone, that is its own name."""
    name = title = unguarded(serving)
    if name in _UNDEFENDED or name in DEFENSES:
        title = _UNDEFENDED[name][0] if name in _UNDEFENDED else DEFENSES[name].title
    return title + " + guard" * has_guard(serving)


def in_a_sentence(serving: str) -> str:
    title = serving_name(serving)
    return title if title[:2].isupper() else title[0].lower() + title[1:]


def about(queries: int) -> str:
    """To two figures. Budgets step by 19%, so no more is known."""
    return f"{round(queries, min(0, 2 - len(str(queries)))):,}"


def _tested(price: Price) -> str:
    """Rounded down, so that it claims no budget that was not tried."""
    return f"{rounded_down(price.tested):,}"


def attack_title(name: str) -> str:
    """Its title, or its name once the package that added it is gone."""
    return ATTACKS[name].title if name in ATTACKS else name


def listed(parts: Iterable[str], word: str = "and") -> str:
    *others, last = parts
    return f"{', '.join(others)} {word} {last}" if others else last


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count > 1)}" if count else f"no {noun}"


def _amount(price: Price) -> str:
    return f"{'maybe ' if price.doubt else ''}{about(price.queries or 0)}"


@dataclass(frozen=True)
class PriceWording:
    """All that the first screen and the terminal say."""

    prices: PriceList

    @property
    def subject(self) -> str:
        return "this endpoint" if self.prices.is_endpoint else "this model"

    def headline(self) -> str:
        """One sentence on what the model costs as it is served now."""
        if self.prices.has_failed:
            return f"{FAILED}, so it says nothing about {self.subject}."
        prices = [self.prices.prices[self.prices.servings[0], goal] for goal in Goal]
        reached = sorted((each for each in prices if each.queries), key=lambda each: each.queries or 0)
        lucky = min(
            (each for each in prices if each.earliest), key=lambda each: each.earliest or 0, default=None
        )
        if not reached and lucky:
            return (
                f"One run made {COPIES[lucky.goal]} of {self.subject} with {about(lucky.earliest or 0)} "
                "queries, though most did not."
            )
        if not reached and (doubt := prices[0].doubt):
            return f"This audit cannot tell what a useful copy of {self.subject} costs: {DOUBTS[doubt]}."
        if not reached:
            return (
                f"No attack tried here made a useful copy of {self.subject} within {_tested(prices[0])} "
                "queries, which does not make it safe."
            )
        first, *others = reached
        money = f" ({amount} at your price)" if (amount := self.money(first.queries)) else ""
        opening = f"{COPIES[first.goal].capitalize()} of {self.subject} costs {_amount(first)} queries{money}"
        sentence = listed([opening, *(f"{COPIES[each.goal]} {_amount(each)}" for each in others)])
        return sentence + (", as far as so few test rows can tell." if first.doubt else ".")

    def meaning(self, goal: Goal) -> str:
        baseline = self.prices.baseline
        if goal is Goal.FAITHFUL:
            at = "" if baseline.task.threshold is None else f" at {baseline.task.threshold:g}"
            return f"Repeats {FAITHFUL_AGREEMENT:.0%} of the model's decisions{at}"
        if goal is Goal.CLONE:
            return f"Also repeats {CLONE_AGREEMENT:.1%} on made-up inputs"
        metric = baseline.task.metric
        scores = (baseline.useful_score, baseline.model_score, baseline.constant_score)
        useful, model, constant = (score_text(metric, each) for each in scores)
        opening = "Nearly as good" + ("" if baseline.useful_score is None else f": {metric.label} {useful}")
        return f"{opening} (model {model}, one fixed answer {constant})"

    def explained(self, serving: str) -> str:
        if has_guard(serving):
            return "for one key, which must pad its queries"
        if serving in _UNDEFENDED:
            return _UNDEFENDED[serving][1]
        return "altered probabilities" if serving in self.prices.settings else ""

    def was(self, price: Price, mark: str = " at another setting") -> str:
        """The same price in the earlier audit, if that had this serving. Another setting adds `mark`."""
        earlier, serving = self.prices.earlier, unguarded(price.serving)
        if earlier is None or price.serving not in earlier.prices:
            return ""
        queries, now = earlier.prices[price.serving].get(price.goal), self.prices.settings.get(serving)
        was = f"was {about(queries)}" if queries else "was not reached"
        return was if earlier.settings.get(serving, now) == now else was + mark

    def money(self, queries: int | None) -> str:
        if (amount := self.prices.terms.money(queries)) is None:
            return ""
        return "under 0.01" if 0 < amount < 0.005 else f"{amount:,.2f}"

    def figure(self, goal: Goal, point: Point | None) -> str:
        """How close a copy came to `goal`."""
        baseline = self.prices.baseline
        if point is None or (figure := baseline.figure(goal, point.scores)) is None:
            return "unknown"
        return score_text(baseline.task.metric, figure) if goal is Goal.USEFUL else percent(figure)

    def short(self, price: Price) -> str:
        if price.doubt:
            return "Cannot tell" + ("" if price.queries is None else f", maybe {about(price.queries)}")
        return f"Not within {_tested(price)}" if price.queries is None else about(price.queries)

    def cell(self, price: Price) -> PriceCell:
        lines = [f"It {was}"] if (was := self.was(price)) else []
        if price.queries is None and price.point:
            best = f"{self.figure(price.goal, price.point)} at {about(price.point.queries)}"
            lines.append(f"Best: {best}, {ENDINGS[price.ending]}")
            lines += [f"One lucky run: {about(price.lowest)}"] if price.lowest else []
        if price.point and (missed := price.point.scores.never_predicts):
            more = ", ..." * (len(missed) > NAMED_CLASSES)
            lines.append(f"That copy never predicts class {', '.join(missed[:NAMED_CLASSES])}{more}")
        if price.limit is not None:
            lines.append(f"Stopped by a limit of {price.limit:,}" if price.limit else "No limit stops it")
        if price.keys:
            lines.append(self.over_keys(price))
        if price.is_past_the_others:
            lines.append(f"Other attacks were tried only up to {_tested(price)}")
        return PriceCell(self.short(price), self.money(price.queries), tuple(lines))

    def over_keys(self, price: Price) -> str:
        return f"Or {about(price.queries_over_keys or 0)} over {about(price.keys)} keys" if price.keys else ""

    def advice(self) -> list[tuple[str, str]]:
        """Each instruction, with its reasons."""
        if self.prices.has_failed:
            return [
                (
                    "Nothing is recommended.",
                    "Run `extractlab check` to see whether the model reads these rows as it should. If it "
                    "does, give more rows, and for pictures a --backbone or another --student.",
                )
            ]
        return [(self.deploy(), self.why()), *self.worth_trying(), (self.limit(), self.protection())]

    def worth_trying(self) -> list[tuple[str, str]]:
        """The least harmful defense that stops a cheapest attack, where none is shown to raise a price."""
        prices = self.prices
        serving = next(
            (
                each
                for each in prices.servings[1:]
                if each in prices.costs and prices.is_affordable(each) and prices.blocked(each)
            ),
            None,
        )
        if serving is None or prices.recommendation.serving != prices.servings[0]:
            return []
        copies, metric = listed(map(COPIES.__getitem__, prices.blocked(serving))), prices.baseline.task.metric
        before, after = (score_text(metric, each) for each in prices.costs[serving].scores[metric])
        cost = f"stays at {after}" if after == before else f"is {after} instead of {before}"
        return [
            (
                f"Consider {in_a_sentence(serving)}.",
                f"The attack that made {copies} does not get through that defense. "
                f"{metric.label} {cost} with it. This shows no higher price, since another "
                f"attack may get through. `extractlab defend --defense {serving}` makes such a bundle.",
            )
        ]

    def advice_text(self) -> str:
        return " ".join(part for each in self.advice() for part in each)

    def deploy(self) -> str:
        """What to serve, as an instruction."""
        chosen = self.prices.recommendation.serving
        serving, guard = unguarded(chosen), ", with the guard on" * has_guard(chosen)
        if serving == self.prices.servings[0]:
            return f"Keep serving {in_a_sentence(serving)}{guard}."
        return f"Serve {'' if serving in _UNDEFENDED else 'with '}{in_a_sentence(serving)}{guard}."

    def gain(self) -> str:
        """What the recommended serving does to the prices, if anything."""
        prices, chosen = self.prices, self.prices.recommendation

        def factor(goal: Goal) -> str:
            before, after = (
                prices.price(each, goal).queries for each in (prices.servings[0], chosen.serving)
            )
            return f"{COPIES[goal]} takes {about((after or 0) // (before or 1))} times as many queries"

        text = f"Then {listed(map(factor, chosen.raises))}." if chosen.raises else ""
        raised = (prices.price(chosen.serving, goal) for goal in chosen.raises)
        if past := [each for each in raised if each.is_past_the_others]:
            shortest = min(past, key=lambda each: each.tested)
            text += f" Other attacks stopped at {_tested(shortest)} queries, and may pay far less."
        return text

    def why(self) -> str:
        prices, chosen = self.prices, self.prices.recommendation
        if chosen.raises:
            text = self.gain()
            if (serving := unguarded(chosen.serving)) == prices.servings[0]:
                return f"{text} No answer changes."
            if serving in _UNDEFENDED:
                return f"{text} Clients lose the probabilities."
            return f"{text} Clients get other probabilities than the model's own."
        costly = [each for each in prices.servings[1:] if prices.raised(each)]
        if not (costly := costly or [each for each in prices.guarded_servings if prices.raised(each)]):
            if any(map(prices.seems_to_raise, prices.candidates)):
                return (
                    "Nothing tested here surely helps. A defense raised a typical price, but the cheapest "
                    "run against it cost no more than the most expensive run without it."
                )
            if unreached := self._unreached():
                return (
                    f"Nothing tested here is shown to help. Against a defense, no attack made {unreached}, "
                    "but that gives no price: the attacks may only have been too weak."
                )
            return "Nothing tested here helps: no defense was seen to double a price."
        names = listed(map(in_a_sentence, costly), "or")
        return f"Switching to {names} would raise a price, but would cost honest clients too much."

    def _unreached(self) -> str:
        """The goals that have a price as the model is served, and none against some defense."""
        prices, (first, *others) = self.prices, self.prices.servings
        goals = [
            COPIES[goal]
            for goal in Goal
            if prices.price(first, goal).queries
            and not all(prices.price(each, goal).queries for each in others)
        ]
        return listed(goals, "or") if goals else ""

    def limit(self) -> str:
        """Which limit to set, as an instruction."""
        if (limit := self.prices.recommendation.limit) is None:
            return "No limit on queries is shown to protect it."
        if has_guard(self.prices.recommendation.serving):
            return f"Give each customer one key, limited to {limit:,} queries in all."
        return f"Limit each customer to {limit:,} queries in all, over all their keys."

    def protection(self) -> str:
        """What that limit protects, and what it does not."""
        prices, chosen = self.prices, self.prices.recommendation
        left = [prices.prices[chosen.serving, goal] for goal in chosen.does_not_protect]
        if prices.gaps:
            return "Not every attack was run to its end, so any limit could be too high."
        sentences = []
        if chosen.protects:
            sentences.append(
                f"Within that, no attack here made {listed(map(COPIES.__getitem__, chosen.protects), 'or')}."
            )
        need = "need" if prices.terms.client_queries else "are assumed to need"
        needs = f"honest customers {need} {prices.client_queries:,}"
        limited = [each for each in left if each.limit is not None]
        if cheap := [each for each in limited if (each.earliest or 0) <= prices.client_queries]:
            copies = listed(
                (
                    f"{COPIES[each.goal]} ({about(each.earliest or 0)} queries in the cheapest run)"
                    for each in cheap
                ),
                "or",
            )
            sentences.append(f"No limit protects against {copies}, since {needs}.")
        if narrow := [f"{each.limit:,} against {COPIES[each.goal]}" for each in limited if each not in cheap]:
            sentences.append(f"A safe limit is {listed(narrow)}, but {needs}.")
        can_mark = not (prices.is_endpoint and prices.servings[0] == LABELS.name)
        if limited and chosen.limit is None and prices.marks is None and can_mark:  # or marks have advice
            sentences.append(
                "The next step is to mark each key's answers with `extractlab defend --mark`, so that "
                "`extractlab trace` can look for the key behind a copy."
            )
        if unknown := [COPIES[each.goal] for each in left if each not in limited]:
            sentences.append(f"This audit has no evidence for a limit against {listed(unknown, 'or')}.")
        return " ".join(sentences)

    def harms(self, servings: Collection[str]) -> list[str]:
        """A warning for each of the `servings` that takes much from honest clients."""
        return [
            f"{serving_name(serving)}: {' '.join(warnings)}"
            for serving, cost in self.prices.costs.items()
            if serving in servings and (warnings := cost.warnings(explained=False))
        ]

    def false_alarms(self) -> str:
        """How the guard treats honest clients."""
        check = self.prices.guard
        assert check is not None
        suspensions = "" if check.obstacle else f"{_counted(check.suspensions, 'suspension')} and "
        alike = (
            "" if check.one_cell_alerts is None else f", and {check.one_cell_alerts:,} for {check.neighbours}"
        )
        return (
            f"Your {check.rows:,} held-out rows, sent one at a time, together and class by class, caused "
            f"{suspensions}{_counted(check.unlike_alerts, 'alert')} for rows unlike the data{alike}. "
            "The guard was calibrated on such rows, so watch your real clients with --guard alert first."
        )

    def guard_gaps(self) -> str:
        """What the guard does not stop."""
        serving = self.prices.listed[-1]
        raised = self.prices.raised(serving, against=unguarded(serving))
        goals = [goal for goal in Goal if goal not in raised and self.prices.price(serving, goal).queries]
        hardly = (
            f"It does not double the price of {listed(map(COPIES.__getitem__, goals), 'or')}. "
            if goals
            else ""
        )
        return (
            f"{hardly}It does not stop a student that asks about real rows, a thief who reads clean or "
            "coarse probabilities far from the boundary, or one with many keys."
        )

    def doubts(self) -> list[str]:
        """Why each "cannot tell" stands in the table."""
        goals: dict[Doubt, dict[str, None]] = {}
        for price in self.prices.prices.values():
            if price.doubt:
                goals.setdefault(price.doubt, {})[COPIES[price.goal]] = None
        return [f"Cannot tell for {listed(each, 'or')}: {DOUBTS[doubt]}." for doubt, each in goals.items()]
