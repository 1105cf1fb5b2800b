import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from extractlab import InputError
from extractlab.attacks.cryptanalysis.checkpoint import FORMAT_VERSION, STATE_FILE
from extractlab.attacks.cryptanalysis.extraction import run_extraction
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.executor import InProcessExecutor
from extractlab.models.architectures.synthetic import balanced
from extractlab.targets.meter import COUNT_FILE, metering
from extractlab.targets.oracle import Oracle

FRAME, VICTIM = Frame.around(12, None, None), balanced((12, 8, 8, 4), 0)


@torch.no_grad()
def run(label, folder, progress=lambda _: None):
    with metering(folder) as meter:
        oracle = Oracle(label, meter=meter)
        return run_extraction(oracle, FRAME, InProcessExecutor(), CryptanalysisSettings(), folder, progress)


@pytest.fixture(scope="module")
def finished(serve, tmp_path_factory):
    """An undisturbed run, its folder, and the queries that it had sent when its first round ended."""
    api, folder, rounds = serve(VICTIM), tmp_path_factory.mktemp("finished"), []

    def progress(message):
        if message.startswith("Round"):
            rounds.append(api.rows)

    return run(api, folder, progress), folder, rounds[0]


@pytest.mark.parametrize("share", [0.01, 0.9])
def test_an_interrupted_run_ends_with_the_same_copy_and_counts_what_it_lost(serve, finished, tmp_path, share):
    whole, _, first_round = finished
    before, after = serve(VICTIM), serve(VICTIM)

    def label(x):
        labels = before(x)
        if before.rows > first_round + share * (whole.queries - first_round):
            raise KeyboardInterrupt
        return labels

    with pytest.raises(KeyboardInterrupt):
        run(label, tmp_path)
    result = run(after, tmp_path)
    torch.testing.assert_close(result.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert after.rows <= whole.queries - first_round
    stages = {stage.name: stage.queries for stage in result.stages}
    assert result.queries == before.rows + after.rows == sum(stages.values())
    assert stages["interrupted"] == result.queries - whole.queries > 0


@pytest.mark.parametrize("name", [STATE_FILE, COUNT_FILE])
@pytest.mark.parametrize("fault", ["damaged", "Upgrade"])
def test_a_damaged_or_newer_file_is_refused_by_name(serve, finished, tmp_path, name, fault):
    folder, api = shutil.copytree(finished[1], tmp_path / "rounds"), serve(VICTIM)
    path = folder / name
    if fault == "damaged":
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    elif name == COUNT_FILE:
        path.write_text(f"{FORMAT_VERSION + 1} 5\n")
    else:
        save_file(load_file(finished[1] / name), path, {"format_version": str(FORMAT_VERSION + 1)})
    with pytest.raises(InputError, match=f"{name}.*{fault}"):
        run(api, folder)
    assert api.rows == 0
