"""The attacks by name. Audits run them in this order."""

from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.attacks.fitting.attack import Fitting, LabelFitting, WaryFitting
from extractlab.attacks.interface import Attack, Family
from extractlab.attacks.students.active import Active
from extractlab.attacks.students.boundary import Boundary
from extractlab.attacks.students.denoiser import Denoiser
from extractlab.attacks.students.hard import Hard
from extractlab.attacks.students.kernel import Kernel, KernelOdds
from extractlab.attacks.students.linear import Linear, LinearOdds
from extractlab.attacks.students.linear_boundary import LinearBoundary
from extractlab.attacks.students.pretrained import Pretrained, PretrainedActive, PretrainedOdds
from extractlab.attacks.students.sharpen import Sharpen
from extractlab.attacks.students.smoothing import Smoothing
from extractlab.attacks.students.soft import Soft
from extractlab.attacks.students.trees import Trees, TreesOdds
from extractlab.registry import Registry

ATTACKS: Registry[type[Attack]] = Registry(
    "attack",
    "extractlab.attacks",
    *(Soft, Hard, Sharpen, Smoothing, Denoiser),
    *(Linear, LinearOdds, Trees, TreesOdds, Kernel, KernelOdds),
    *(Pretrained, PretrainedOdds, PretrainedActive, Active, Boundary, LinearBoundary),
    *(Fitting, WaryFitting, LabelFitting),
    Cryptanalysis,
)


def attacks_of(family: Family) -> list[Attack]:
    """Each attack of that family, with its default settings."""
    return [kind() for kind in ATTACKS.values() if kind.family is family]
