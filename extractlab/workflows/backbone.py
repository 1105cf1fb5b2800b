"""Gives the attackers of an image model their pretrained backbone, or says why they have none."""

from dataclasses import dataclass

from torch import Tensor

from extractlab.errors import InputError
from extractlab.evaluation.scorer import SCREENING_ROWS
from extractlab.models.backbone import (
    BACKBONE_ROWS,
    DEFAULT_BACKBONES,
    Backbone,
    BackboneMissing,
    load_backbone,
)
from extractlab.models.training import best_device
from extractlab.progress import Progress
from extractlab.rows.pictures import Image
from extractlab.targets.interface import Reference

NONE = "none"  # as --backbone


@dataclass(frozen=True)
class OpenBackbone:
    """A backbone that was loaded, or a report's sentence on why it was not. A table has neither."""

    backbone: Backbone | None = None
    missing: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.backbone.name if self.backbone else ""

    def caching(
        self,
        rows: Tensor,
        reference: Reference,
        progress: Progress,
        random_rows: int | None = SCREENING_ROWS,
        most_rows: int = BACKBONE_ROWS,
    ) -> Backbone | None:
        """The backbone, with the features of the attackers' `rows` and of the inputs that score copies."""
        if self.backbone is None:
            return None
        progress.step(f"Computing the features of the pictures with {self.name}")
        random = [x[:random_rows] for x, _ in reference.random()][:1]
        xs = (rows[:most_rows], reference.held_out.x, *random)
        return self.backbone.caching(*xs, device=best_device(), progress=progress.update)


def check_backbone(name: str | None, image: Image | None) -> None:
    if image is None and name is not None and name.lower() != NONE:
        raise InputError("--backbone is for pictures, and these rows are not. Leave it out.")


def open_backbone(name: str | None, image: Image | None, rows: Tensor, progress: Progress) -> OpenBackbone:
    """The backbone that the user named, or the first of the defaults that can be had."""
    if image is None:
        return OpenBackbone()
    names, cause = (name,) if name else DEFAULT_BACKBONES, f"--backbone is {NONE}"
    for each in () if name and name.lower() == NONE else names:
        try:
            return OpenBackbone(load_backbone(each, image, rows, progress.note))
        except BackboneMissing as error:
            cause = str(error)
    missing = f"The attacker with a pretrained network is missing, so these prices are too high: {cause}."
    progress.note(f"Warning: {missing}")
    return OpenBackbone(missing=(missing,))
