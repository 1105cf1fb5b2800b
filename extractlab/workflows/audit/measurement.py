"""Runs an audit's curves round by round, and keeps the price list that they give so far."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from extractlab.analysis.price_list import PriceList
from extractlab.attacks.students.pretrained import MOST_ROWS
from extractlab.evaluation.curves import CurveStore, CurveTrial, Point
from extractlab.evaluation.goals import Goal
from extractlab.progress import Progress
from extractlab.workflows.backbone import OpenBackbone

RunCurves = Callable[[CurveStore, Sequence[CurveTrial]], Sequence[Point]]


class Measurement:
    """No trial is run twice, so one that an endpoint did not answer is not asked for again."""

    def __init__(
        self, store: CurveStore, backbone: OpenBackbone, run: RunCurves, progress: Progress, prices: PriceList
    ) -> None:
        self.prices = prices
        self._store, self._backbone, self._run, self._progress = store, backbone, run, progress
        self._tried: set[str] = set()
        self._rows_with_features = 0

    def add(self, points: Iterable[Point]) -> None:
        """An attack that starts again repeats its copies, and each counts once."""
        copies = {(each.curve, each.seed, each.queries, each.scores): each for each in self.prices.points}
        copies |= {(each.curve, each.seed, each.queries, each.scores): each for each in points}
        self.prices = replace(self.prices, points=tuple(copies.values()))

    def measure(self, trials: Iterable[CurveTrial], what: str) -> bool:
        """Run those `trials` that are new, and say whether there were any."""
        # An attack that starts again runs once in a round, so that its points can be told apart.
        waiting = (each for each in trials if not self._is_tried(each))
        new = list({each.curve if each.attack.incremental else each.name: each for each in waiting}.values())
        if not new:
            return False
        self._tried.update(self._store.path(each).name for each in new)
        self._compute_features([each for each in new if each.attack.uses_backbone])
        most = max(each.budgets[-1] for each in new)
        self._progress.step(f"{what} {len(new)} curve{'s' * (len(new) > 1)}, up to {most:,} queries")
        points = self._run(self._store, new)
        budgets = {
            each.curve: each.budgets[-1]
            for each in new
            if each.attack.incremental and each.attack.makes_inputs()
        }
        ends = {each.curve: each.queries for each in sorted(points, key=lambda point: point.queries)}
        self.add(
            replace(each, stopped=True)
            if each.queries == ends[each.curve] < budgets.get(each.curve, 0) and not self._reaches_all(each)
            else each
            for each in points
        )
        return True

    def go_on(self, next_steps: Callable[[PriceList], Sequence[CurveTrial]]) -> None:
        """Run the `next_steps` until there are none."""
        while self.measure(next_steps(self.prices), "Going on with"):
            pass

    def recall(self, trials: Iterable[CurveTrial]) -> None:
        """Add what earlier runs made of the `trials` at other budgets, since any copy is evidence."""
        stored = [each for trial in trials for each in self._store.stored_like(trial)]
        while self.measure(stored, "Adding from earlier runs"):
            pass

    def _is_tried(self, trial: CurveTrial) -> bool:
        return self._store.path(trial).name in self._tried

    def _reaches_all(self, point: Point) -> bool:
        return all(self.prices.baseline.reaches(goal, point.scores) for goal in Goal)

    def _compute_features(self, trials: Sequence[CurveTrial]) -> None:
        """Put the pictures that these `trials` ask about through the backbone, once for all of them."""
        waiting = [each for each in trials if not self._store.finished(each)]
        trial = max(waiting, key=lambda each: (each.goes_on, each.budgets[-1]), default=None)
        if trial is None:
            return
        experiment = self._store.experiment
        rows = experiment.knowledge_in(trial).rows
        assert rows is not None
        count = min(len(rows), max(MOST_ROWS, trial.budgets[-1] * trial.goes_on))
        if count > self._rows_with_features:
            reference = experiment.target.reference(None, precise=False)
            backbone = self._backbone.caching(rows, reference, self._progress, most_rows=count)
            experiment = replace(experiment, knowledge=replace(experiment.knowledge, backbone=backbone))
            self._store, self._rows_with_features = replace(self._store, experiment=experiment), count
