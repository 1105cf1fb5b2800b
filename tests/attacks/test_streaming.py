import torch

from extractlab.attacks.interface import Knowledge, Workspace
from extractlab.attacks.students import hard
from extractlab.targets.oracle import Oracle


def test_a_student_without_rows_spends_exactly_its_labels_in_rounds_of_bounded_size(monkeypatch):
    monkeypatch.setattr(hard, "MOST_VALUES", 1200)
    sizes = []

    def answer(x):
        sizes.append(len(x))
        return x[:, 0] > x[:, 1]

    oracle = Oracle(answer, 1001)
    (snapshot,) = hard.Hard().run(oracle, Knowledge(4, 2), [1001], Workspace())
    assert oracle.queries == 1001
    assert max(sizes) <= 300
    x = torch.randn(2000, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    assert (snapshot.model(x).argmax(dim=1) == (x[:, 0] > x[:, 1])).double().mean() > 0.95
