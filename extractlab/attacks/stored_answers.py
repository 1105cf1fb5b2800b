"""The checkpoint of an extraction that is rebuilt from its answers: the rows, their answers and the cost."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from extractlab.attacks.recovery import StageCost
from extractlab.storage import PRIVATE, check_version, reading_own, write_atomic

ANSWERS_FORMAT = 1


def save_answers(path: Path, x: Tensor, answers: Tensor, costs: Iterable[StageCost]) -> None:
    metadata = {"format_version": str(ANSWERS_FORMAT), "costs": json.dumps(list(map(asdict, costs)))}
    write_atomic(path, save({"x": x, "answers": answers}, metadata), PRIVATE)


def load_answers(path: Path) -> tuple[Tensor, Tensor, list[StageCost]]:
    with reading_own(path), safe_open(path, framework="pt") as file:
        check_version(path, int(file.metadata()["format_version"]), ANSWERS_FORMAT)
        costs = [StageCost(**each) for each in json.loads(file.metadata()["costs"])]
        return file.get_tensor("x").clone(), file.get_tensor("answers").clone(), costs
