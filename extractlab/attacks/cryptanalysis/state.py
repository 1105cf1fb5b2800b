"""Everything that an extraction carries from one round to the next."""

from dataclasses import dataclass

from torch import Tensor

from extractlab.attacks.cryptanalysis.boundary import BoundaryPoints
from extractlab.attacks.cryptanalysis.duals import Findings
from extractlab.attacks.cryptanalysis.fit import Marks
from extractlab.attacks.cryptanalysis.geometry import Memo
from extractlab.attacks.cryptanalysis.network import Network
from extractlab.attacks.cryptanalysis.result import LayerOrigin
from extractlab.attacks.cryptanalysis.verification import Check
from extractlab.attacks.cryptanalysis.walk import Terrain


@dataclass(frozen=True)
class Attempt:
    """A whole copy, and how it fared."""

    network: Network
    origins: tuple[LayerOrigin, ...]
    check: Check


@dataclass(frozen=True)
class Counters:
    round: int = 0
    judged: bool = True  # this round's geometry has been scored and, if it was ready, reconstructed
    far: bool = False  # walkers also start far from the data
    effort: int = 0  # that this round's search for rows was given
    stalls: int = 0  # rounds in a row that found nothing new
    record: float = 0.0  # the best score of any round
    attempts: int = 0
    attempted: float = 0.0  # the score at the last attempt


@dataclass(frozen=True)
class State:
    terrain: Terrain
    findings: Findings
    retired: Tensor  # (duals,) bool: surplus duals of known rows, which are no longer looked at
    memos: tuple[Memo, ...]  # of the round before
    marks: Marks
    wrong: BoundaryPoints  # where this round's copy missed the boundary
    best: Attempt | None = None
    counters: Counters = Counters()

    @property
    def agreement(self) -> float:
        return (self.best and self.best.check.agreement) or 0.0

    @classmethod
    def initial(cls, terrain: Terrain, far: bool) -> "State":
        basis = terrain.basis
        findings = Findings.empty(basis.shape[1], basis)
        none, points = findings.segments, basis.new_zeros(0, len(basis))
        marks, wrong = (
            Marks(none.start, none.classes, none.error),
            BoundaryPoints(points, points, none.classes),
        )
        return cls(terrain, findings, findings.duals.inferred, (), marks, wrong, counters=Counters(far=far))
