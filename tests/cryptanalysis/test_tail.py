import pytest
import torch

from extractlab.attacks.cryptanalysis.arrays import Draws
from extractlab.attacks.cryptanalysis.boundary.bisection import OracleView
from extractlab.attacks.cryptanalysis.extraction import run_extraction
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.prefix import BIAS, EstimatedLayer, Prefix
from extractlab.attacks.cryptanalysis.reconstruction.network import CandidateCopy
from extractlab.attacks.cryptanalysis.reconstruction.tail import train_tail
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings, StoppingSettings, TailSettings
from extractlab.attacks.cryptanalysis.stopping import prefers_trained
from extractlab.executor import InProcessExecutor
from extractlab.models.architectures.synthetic import balanced
from extractlab.targets.oracle import Oracle

VICTIM = balanced((8, 8, 8, 3), 0)


@torch.no_grad()
def test_boundary_points_teach_a_tail_more_than_labels_and_stop_at_the_budget(serve):
    frame, basis = Frame.around(8, None, None), torch.eye(8, dtype=torch.float64)
    rows = torch.cat([VICTIM[0].weight, VICTIM[0].bias[:, None] / BIAS], 1)
    prefix = Prefix((EstimatedLayer(rows, rows.new_zeros(8, 9, 1)),))

    def errors(labels, point_queries):
        view = OracleView(Oracle(api := serve(VICTIM), 100_000), frame)
        network = train_tail(view, basis, prefix, labels, point_queries, 300, Draws(0), TailSettings())
        assert 80_000 < api.rows <= 100_000
        assert network.layers[0].equal(rows)
        return 1 - api.agreement(CandidateCopy(network, frame, basis).export())

    assert errors(20_000, 1_000_000) < errors(100_000, 0) / 2


@pytest.mark.parametrize(
    ("fitted", "trained", "replaced"), [(0.99, 0.991, False), (0.99, 0.995, True), (0.9, 0.901, True)]
)
def test_a_good_fitted_copy_gives_way_only_to_a_clearly_better_tail(fitted, trained, replaced):
    assert prefers_trained(fitted, trained, StoppingSettings()) is replaced


def test_a_budget_that_ends_geometry_early_still_buys_a_trained_copy(serve):
    """Fitting an output layer to the first hidden one would spend it all, and score about chance, 12%."""
    api = serve(balanced((32, 32, 32, 32, 10), 0))
    oracle, frame = Oracle(api, 300_000), Frame.around(32, None, None)
    with torch.no_grad():
        settings = CryptanalysisSettings(tail_steps=1000)
        result = run_extraction(oracle, frame, InProcessExecutor(), settings, None, lambda _: None)
    assert api.agreement(result.model) > 0.35
