"""Fits a student to probabilities, in rounds of asking, pruning, widening and descent.

A probability vector is K - 1 real numbers, so a network of P weights is fixed by little more than P / (K - 1)
answers.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from extractlab.attacks.fitting.clean import grid_step
from extractlab.attacks.fitting.fit import Ask, Fit, logit_spread
from extractlab.attacks.fitting.probing import SubspaceProber
from extractlab.attacks.fitting.questions import Guide, Questioner
from extractlab.attacks.fitting.replicas import Search
from extractlab.attacks.fitting.settings import ProbabilitySettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.answers import SMALLEST, Logits
from extractlab.attacks.fitting.student.descent import Descent, descend
from extractlab.attacks.fitting.student.finishing import corrected, slimmed, solved
from extractlab.attacks.fitting.student.network import Activation, Network
from extractlab.attacks.fitting.student.projection import Projection, trained_afresh
from extractlab.attacks.fitting.two_classes.rounds import TwoClassRounds
from extractlab.attacks.interface import Workspace
from extractlab.models.architectures.stages import Shape
from extractlab.seeds import derive_seed

MEASURED_ROWS = 4000
FORGOTTEN_SHARE, FORGETTING_ERROR = 0.15, 0.3  # of a round's nearly clean answers; in log-units


@dataclass
class History:
    """What the rounds so far have shown, beside their errors."""

    worst: float = math.inf  # the largest residual on the last round's answers, before it learnt from them
    margin_error: float = math.inf  # of the top two logits on those, in log-units
    trained_worst: float = math.inf  # the largest residual on all the answers, after a finish
    confirmed: int = 0  # new answers in a row that it has predicted exactly
    searched: int = 0  # the number of answers when replicas were last tried
    finished: int = 0  # and when Newton's method was
    projected: int = 0  # and when a subspace was found


class ProbabilityFit(Fit):
    """It starts as two dense layers of ReLU, or with the victim's shape if that is `granted`."""

    def __init__(
        self,
        ask: Ask,
        space: InputSpace,
        seed: int,
        settings: ProbabilitySettings,
        workspace: Workspace,
        granted: Shape | None = None,
    ) -> None:
        settings = settings.for_convolutions() if granted else settings
        super().__init__(space, seed, settings, workspace.device, granted)
        self._settings, self._executor = settings.for_features(space.dim), workspace.executor
        self.questioner = Questioner(ask, space, settings, self.source, workspace.device)
        self.history, self._missed = History(), self.x
        self.two_classes = TwoClassRounds(self, self.questioner.ask, settings.two_classes)
        self.prober = SubspaceProber(self.questioner.ask, space, seed, settings.probing)
        self.subspace: Tensor | None = None  # (d, r): what the victim's first layer reads, if that is known
        self.most_queries = math.inf  # that it will ever get

    @property
    def fits_exactly(self) -> bool:
        """Whether it gives all its answers back. Only new ones can show that it is the victim."""
        return self.history.trained_worst < self._settings.solved_below

    @property
    def solved(self) -> bool:
        return self.history.confirmed >= self._settings.confirming_answers

    @property
    def stalled(self) -> bool:
        """While a subspace is being measured, the student learns nothing."""
        return super().stalled and not self.prober.is_completing

    def learn(self, count: int) -> None:
        self.source.manual_seed(derive_seed(self.seed, f"round {self.asked}"))  # a resumed fit asks anew
        if self.questioner.floor is not None and self.questioner.classes == 2:
            self.two_classes.learn(count, self.questioner.floor)
            return
        goal, subspace = self.asked + count, self._probe(count)
        if subspace is not None:
            self._start_within(subspace, goal - self.asked)
        elif self.asked < goal:
            self._learn_from_new(goal - self.asked)

    def _probe(self, count: int) -> Tensor | None:
        """Spend some of `count` queries on finding a subspace, if a dense student is still far off."""
        dense = self.network is not None and not self.network.convolutions and self.questioner.floor is None
        wanted = self.prober.is_completing or self.error > self._settings.poor_error
        if not dense or not wanted or self.prober.state.over or len(self.x) < self.space.dim:
            return None
        if not (self.answers > SMALLEST).all(dim=1).any():  # they are rounded, or only the top ones
            return None
        subspace = self.prober.probe(count, len(self.x), self.most_queries - self.asked)
        self.asked = self.questioner.asked
        return subspace

    def _start_within(self, subspace: Tensor, count: int) -> None:
        """Spend `count` more queries, and go on with a new student in the `subspace` if that is better."""
        settings = self._settings
        if count:
            self.keep(*self.questioner.answers(count, None))
        self.asked, self.subspace = self.questioner.asked, subspace.to(self.device)
        projection, held = Projection(self.subspace), math.ceil(settings.held_back * len(self.x))
        answers = Logits.of(self.x, self.answers, self.scale)
        within, last = projection.answers(answers), answers[-held:]
        descent = self._descent(settings.subspace_steps)
        # Far from the victim, a smooth student beats one of ReLU by chance. Only tanh is really another kind.
        bounded = self.network is not None and self.network.activation is Activation.TANH
        activation = Activation.TANH if bounded else Activation.RELU
        fresh = projection.lifted(
            trained_afresh(within[:-held], within[-held:], activation, descent, settings, self.source)
        )
        if last.typical_error(last.residuals(fresh(last.x))) < self.error:
            self.network, self.history = fresh, History()
            self._measure(fresh, last)
        self.history.projected = len(self.x)
        self._train(held)

    def _learn_from_new(self, count: int) -> None:
        floor = self.questioner.floor
        x, served = self.questioner.answers(count, self._guide(), self._reach())
        self.asked = self.questioner.asked
        if self.questioner.floor != floor:  # the answers so far were spoilt
            self.network, self.x, self.errors, self.history = None, self.x[:0], {}, History()
        if not len(x):
            return
        if self.network:
            self._measure(self.network, Logits.of(x, served, self.scale))
            if floor is not None and floor < self._settings.nearly_clean:
                self._forget_worst(self.network, int(FORGOTTEN_SHARE * len(x)))
        self.keep(x, served)
        if self.fits_exactly and self.history.worst < self._settings.solved_below:
            self.history.confirmed += len(x)
            return
        self._train(len(x))

    def _train(self, new: int) -> None:
        """Fit all the answers, of which the last are `new`."""
        # The targets keep a spread of 1, which the rates assume, and the student keeps its logits.
        before, self.scale = self.scale, logit_spread(Logits.of(self.x, self.answers, 1.0).logs)
        network = (
            self.network.scaled(before / self.scale)
            if self.network
            else self.first_network(self.answers.shape[1])
        )
        answers = Logits.of(self.x, self.answers, self.scale)
        tolerance = self._settings.pruning_per_error * max(self.error, self._settings.least_error)
        network = self.reshaped(network, tolerance, len(answers) * (network.classes - 1))
        tried = len(answers) >= 2 * self.history.projected
        if tried and self._is_stuck and self.error > self._settings.finish_below:
            self.subspace = None  # the victim may read more than that
        projection = Projection.around(network, self.subspace)
        within = projection.answers(answers)
        search = self._search(within, new)
        network = self._descended(projection.network(network), within, search)
        self.network = self._finished(network, answers, projection, search)

    def _reach(self) -> float:
        if self.fits_exactly:
            return self._settings.confirming_reach
        return self._settings.reaches.get(self.network.activation, 1.0) if self.network else 1.0

    def _guide(self) -> Guide | None:
        if self.network is None:
            return None
        coarse = float((self.answers[-MEASURED_ROWS:] > SMALLEST).double().mean()) < 0.5
        network, seen = self.network.scaled(self.scale), self.x[-MEASURED_ROWS:]
        return Guide(network, self.history.margin_error, seen, self._missed, coarse)

    def _measure(self, network: Network, answers: Logits) -> None:
        settings, residuals = self._settings, answers.residuals(network(answers.x))
        lengths = residuals.norm(dim=1) / network.classes**0.5
        self.errors[self.asked] = answers.typical_error(residuals)
        self.history.worst = float(residuals.abs().max())
        self._missed = answers.x[
            lengths > max(settings.solved_below, settings.missed_above * float(lengths.median()))
        ]
        first, second = residuals.gather(1, answers.logs.topk(2).indices).T
        # A guided search finds only the boundaries that lie within its reach, so this errs on the low side.
        self.history.margin_error = self.scale * float((first - second).square().mean().sqrt())

    def _forget_worst(self, network: Network, count: int) -> None:
        """Drop the answers that it fits worst, once it is good enough to tell those that are least clean."""
        if self.history.margin_error < FORGETTING_ERROR:
            old = Logits.of(self.x, self.answers, self.scale)
            ranked = old.residuals(network(old.x)).norm(dim=1).argsort()
            kept = ranked[: max(1, len(old) - count)].sort().values
            self.x, self.answers = self.x[kept], self.answers[kept]

    def _search(self, answers: Logits, new: int) -> Search:
        """The replicas that this round may try. Its `new` answers come last."""
        seed, trial = (
            derive_seed(self.seed, f"search {self.asked}"),
            self._descent(self._settings.trial_steps),
        )
        space = self.space if self.subspace is None else InputSpace.around(answers.x.shape[1], None, None)
        return Search(answers[:-new], answers[-new:], space, trial, self._settings, seed, self._executor)

    def _descent(self, steps: float) -> Descent:
        settings, error = self._settings, max(self.error, self._settings.least_error)
        if self.network and self.network.convolutions:
            settings = settings.for_convolutions()
        many = max(1.0, len(self.x) / settings.many_answers)
        return Descent(
            max(settings.fewest_steps, round(steps)),
            round(settings.batch * min(settings.most_batch_growth, many**settings.steps_growth)),
            min(settings.rate, settings.rate_per_error * error),
            min(
                self.lasso_share * settings.lasso / many**settings.lasso_fall,
                settings.lasso_per_error * error,
            ),
            settings.sharpest * max(1.0, settings.sharper_below / error),
        )

    def _descended(self, network: Network, answers: Logits, search: Search) -> Network:
        settings, old, new = self._settings, len(search.old), len(search.new)
        if self._is_time_to_search(old):
            network = self._best_replica(network, search)
        fewest = settings.fewest_doublings if self.asked < self.most_queries else settings.last_doublings
        steps = (
            settings.steps_per_doubling
            * max(fewest, math.log2(1 + new / max(new, old)))
            * min(1, len(answers) / settings.few_answers)
        )
        steps *= max(1, len(answers) / settings.many_answers) ** settings.steps_growth
        moved, latest = descend(network, answers, self._descent(steps), self.source), answers[-MEASURED_ROWS:]
        # A student that was all but exact is only shaken by descent.
        return min(moved, network, key=lambda each: float(latest.error(each(latest.x))))

    def _is_time_to_search(self, answers: int) -> bool:
        """Whether the error is falling too slowly for the right architecture, and the answers have grown."""
        if self.granted and self.granted.activation:
            return False
        settings, before = self._settings, self.history.searched
        growth = settings.search_growths[before >= settings.frequent_searches]
        due = answers >= max(settings.first_search, growth * before)
        if not due or self.error <= settings.least_error or self.gained(settings.fast_gain, growth=1.4):
            return False
        rounding = grid_step(self.answers[-MEASURED_ROWS:]) / 12**0.5 / self.scale  # of a uniform error
        return not before or self.error > settings.explained_by_rounding * rounding

    @property
    def _is_stuck(self) -> bool:
        """Whether the error fell too slowly while the queries doubled."""
        return not self.gained(self._settings.fast_gain, growth=2)

    def _best_replica(self, network: Network, search: Search) -> Network:
        """Replicas that start afresh take long, and later win only if the fit is poor or stuck."""
        settings, first = self._settings, not self.history.searched
        poor = self.error > settings.poor_error
        stuck = self._is_stuck
        fresh_steps = settings.fresh_steps if poor else settings.shape_steps if stuck or first else 0
        self.history.searched, best = (
            len(search.old),
            search.best_activation(network, fresh_steps),
        )
        if stuck and self.error > settings.finish_below and not first and not self.granted:
            best = search.best_shape(best)
        return best.network.to(self.device)

    def _finished(self, network: Network, answers: Logits, projection: Projection, search: Search) -> Network:
        """The student out of its `projection`: if it is close, with only the victim's units, and solved."""
        settings, history = self._settings, self.history
        due = self.fits_exactly or len(answers) >= settings.finish_growth * history.finished
        history.trained_worst, history.confirmed = math.inf, 0
        if network.convolutions or answers.leeway:
            return projection.lifted(network)
        if self.error > settings.finish_below or not due:
            network, close = projection.lifted(network), self.error <= settings.corrected_below
            return corrected(network, answers, settings) if close and self.subspace is not None else network
        if len(network.widths) > 1 and (shallower := self._shallower(network, search)):
            return projection.lifted(shallower.to(self.device))
        network = projection.lifted(slimmed(network, projection.answers(answers), settings, self.source))
        network = solved(network, answers, settings)
        history.finished, history.trained_worst = len(answers), answers.worst(network(answers.x))
        return network

    def _shallower(self, network: Network, search: Search) -> Network | None:
        """A layer less is tried before the first finish, and later with more steps while it is stuck."""
        settings = self._settings
        if not self.history.finished:
            return search.shallower(network, settings.fresh_steps, settings.shallower_below)
        if self.error < settings.least_error or not self._is_stuck:
            return None
        return search.shallower(network, settings.shape_steps, settings.shallower_within * self.error)
