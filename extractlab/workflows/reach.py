"""What the owner can tell beforehand about which attacks apply to a model."""

from torch import Tensor, nn

from extractlab.analysis.scoring import random_inputs
from extractlab.models.image import Image
from extractlab.models.victim import Victim
from extractlab.seeds import generator

# On larger pictures, a model whose layers cannot be seen is all but surely convolutional, and slow to ask.
MOST_PIXELS_UNSEEN = 1024
PROBE_ROWS, PROBE_SPREAD = 16, 30.0  # as far out as the extraction goes
PICKY = "it refuses inputs that are unlike its data"


def is_picky(victim: Victim, examples: Tensor) -> bool:
    """Whether it fails on random inputs, as one that encodes categories or takes logarithms does."""
    x = random_inputs(PROBE_ROWS, victim.input_dim, examples, generator(0, "probe"))
    x[::2] += PROBE_SPREAD * (x[::2] - x.mean(dim=0))
    try:
        return not victim.can_answer(x)
    except Exception:  # the user's own code, which may raise anything
        return True


def unmodelled(victim: Victim, image: Image | None) -> str | None:
    """Why the victim is plainly no fully connected network, if it is not."""
    if victim.mlp is not None:
        return None
    if any(isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) for layer in victim.network.modules()):
        return "it has convolutions"
    if image is not None and image.size > MOST_PIXELS_UNSEEN:
        return "it reads large images, and is not known to be fully connected"
    return None
