"""The attacks by name. Audits run them in this order."""

from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.attacks.cryptanalysis.settings import SubspaceSettings
from extractlab.attacks.fitting.attack import (
    Fitting,
    GrantedLabelExtraction,
    LabelFitting,
    WaryFitting,
    WaryLabelFitting,
)
from extractlab.attacks.interface import Attack, Family
from extractlab.attacks.recovery import Reads
from extractlab.attacks.students.active import Active
from extractlab.attacks.students.active_odds import ActiveOdds
from extractlab.attacks.students.boundary import Boundary
from extractlab.attacks.students.denoiser import Denoiser
from extractlab.attacks.students.edits import Edits
from extractlab.attacks.students.encoder import EncoderActive, EncoderOdds, EncoderPublic
from extractlab.attacks.students.hard import Hard
from extractlab.attacks.students.kernel import Kernel, KernelOdds
from extractlab.attacks.students.linear import Linear, LinearOdds
from extractlab.attacks.students.linear_boundary import LinearBoundary
from extractlab.attacks.students.pretrained import Pretrained, PretrainedActive, PretrainedOdds
from extractlab.attacks.students.sharpen import Sharpen
from extractlab.attacks.students.smoothing import Smoothing
from extractlab.attacks.students.soft import Soft
from extractlab.attacks.students.table_extraction import TableExtraction
from extractlab.attacks.students.tfidf import Tfidf, TfidfOdds
from extractlab.attacks.students.trees import Trees, TreesOdds
from extractlab.attacks.trees.attack import TreeSolving
from extractlab.attacks.trees.extraction import RulesOrStudent, RulesOrWeights
from extractlab.attacks.words.attack import WordSolving
from extractlab.registry import Registry
from extractlab.rows.interface import Rows
from extractlab.rows.numbers import NUMBERS

ATTACKS: Registry[type[Attack]] = Registry(
    "attack",
    "extractlab.attacks",
    *(Soft, Hard, Sharpen, Smoothing, Denoiser),
    *(Linear, LinearOdds, Trees, TreesOdds, Kernel, KernelOdds, ActiveOdds),
    *(Pretrained, PretrainedOdds, PretrainedActive, Active, Boundary, LinearBoundary),
    *(Tfidf, TfidfOdds, EncoderActive, EncoderOdds, EncoderPublic, Edits),
    *(Fitting, WaryFitting, LabelFitting, WaryLabelFitting),
    TreeSolving,
    WordSolving,
    Cryptanalysis,
)

LABEL_EXTRACTION = Cryptanalysis.name  # its copy is the one in an audit's extraction/ folder
MOST_FEATURES = SubspaceSettings.most_inputs  # that it takes


def extraction_attack(
    reads: Reads, cross_layer: bool = True, inputs: Rows = NUMBERS, granted: bool = False
) -> Attack:
    """The attack that `extract` runs."""
    if not inputs.is_continuous:
        return TableExtraction() if reads == "labels" else RulesOrStudent()
    if reads == "probabilities":
        return RulesOrWeights()
    return GrantedLabelExtraction() if granted else Cryptanalysis(cross_layer=cross_layer)


def attacks_for(inputs: Rows, family: Family | None = None) -> list[Attack]:
    """Each attack that suits such rows, of any family or of that one, with its default settings."""
    return [kind() for kind in ATTACKS.values() if kind.suits(inputs) and family in (None, kind.family)]
