"""The one way in for a user's model."""

from pathlib import Path

from extractlab.data.dataset import Dataset
from extractlab.models.loading import load_victim
from extractlab.models.options import ModelOptions
from extractlab.models.victim import Victim


def open_model(source: str | Path | object, options: ModelOptions, sample: Dataset | None) -> Victim:
    """`sample` gives the shape of a row, and rows on which to tell what the outputs are."""
    return load_victim(Path(str(source)))
