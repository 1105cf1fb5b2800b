"""What can be chosen about an extraction."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CryptanalysisSettings:
    seed: int = 0
    cross_layer: bool = True
    replicas: int = 3  # of the sign search
    marks_per_parameter: float = 1.25  # fresh boundary points for the final fit
    growth_steps: int = 8  # each adds a few neurons to a copy that is not good enough
    tail_steps: int = 6000  # of Adam, where geometry stalls
