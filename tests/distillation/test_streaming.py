import torch

from extractlab.attacks.students import streaming
from extractlab.targets.oracle import Oracle


def test_a_student_spends_exactly_its_labels_in_rounds_of_bounded_size(monkeypatch):
    monkeypatch.setattr(streaming, "ROUND_VALUES", 1200)
    source, sizes = torch.Generator().manual_seed(0), []

    def draw(rows):
        sizes.append(rows)
        return torch.randn(rows, 4, generator=source, dtype=torch.float64)

    oracle = Oracle(lambda x: x[:, 0] > x[:, 1], 1001)
    student = streaming.distil_stream(oracle, draw, 1001, 2, seed=0)
    assert oracle.queries == 1001
    assert max(sizes) <= 300
    x = draw(2000)
    assert (student(x).argmax(dim=1) == (x[:, 0] > x[:, 1])).double().mean() > 0.95
