"""Label-only cryptanalytic extraction as an `Attack`. `extraction.py` has the algorithm."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch

from extractlab.attacks.cryptanalysis.extraction import run_extraction
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.interface import Attack, Budgets, Family, Knowledge, Snapshot, Workspace
from extractlab.scratch import scratch_folder
from extractlab.targets.offers import Offer
from extractlab.targets.oracle import Oracle


class Cryptanalysis(Attack):
    """The fields are those of `CryptanalysisSettings` that a sweep may vary."""

    name = "cryptanalytic"
    title = "Label-only extraction"
    family = Family.EXTRACTION
    needs = (Offer.CONTINUOUS, Offer.ANY_INPUT, Offer.FULLY_CONNECTED)
    resumes = True

    cross_layer: bool = CryptanalysisSettings.cross_layer
    replicas: int = CryptanalysisSettings.replicas
    marks_per_parameter: float = CryptanalysisSettings.marks_per_parameter
    growth_steps: int = CryptanalysisSettings.growth_steps
    tail_steps: int = CryptanalysisSettings.tail_steps

    @property
    def purpose(self) -> str:
        return "label-only attack"

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        settings = CryptanalysisSettings(seed=knowledge.seed, **self.model_dump())
        examples = None if knowledge.examples is None else knowledge.examples.double()
        frame = Frame.around(knowledge.input_dim, examples, knowledge.box).to(workspace.device)
        folder, found = workspace.folder, None

        def progress(text: str) -> None:
            workspace.progress(text)
            workspace.watch({"queries": oracle.queries})

        with ExitStack() as stack:
            if folder is None and len(budgets) > 1:  # each budget goes on from the last one's checkpoint
                folder = stack.enter_context(scratch_folder("rounds"))
            for _ in budgets:
                if found is None or found.status != "exact":
                    with torch.no_grad():
                        found = run_extraction(oracle, frame, workspace.executor, settings, folder, progress)
                yield Snapshot(found.model, found)
