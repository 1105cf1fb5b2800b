"""What only a real GPU can show. Without Ray and MLflow, run it with `pytest --noconftest`."""

import pytest
import torch

from extractlab.attacks.cryptanalysis.arrays import add_at
from extractlab.models import training
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.training import Recipe, best_device
from extractlab.rows.pictures import Image, Pictures
from extractlab.seeds import generator

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("architecture", ["cnn", "cnn-pooled", "resnet8", "resnet18"])
@pytest.mark.parametrize("soft", [False, True])
def test_replayed_training_gives_the_weights_and_losses_of_plain_training(architecture, soft, monkeypatch):
    source, image = generator(0, "rows"), Image(3, 16, 16)
    x = torch.randint(256, (203, image.size), generator=source, dtype=torch.uint8)  # two sizes of batch
    served = torch.rand(len(x), 3, generator=source).softmax(dim=1)
    recipe = Recipe(epochs=4, batch_size=32, crop_padding=0 if soft else 2, flip=not soft)

    def fit():
        losses, targets = [], served if soft else served.argmax(dim=1)
        network = Blueprint(architecture, Pictures(image), recipe).fit(
            x, targets, 3, 0, device=best_device(), progress=lambda *epoch: losses.append(epoch)
        )
        return losses, network.state_dict()

    losses, weights = fit()
    monkeypatch.setattr(training, "Replayed", lambda step: step)
    plain_losses, plain_weights = fit()
    assert losses == plain_losses
    assert [name for name in weights if not weights[name].equal(plain_weights[name])] == []


def test_sums_by_row_repeat():
    source = generator(0, "sums")
    rows = torch.randint(10, (100_000,), generator=source).cuda()
    values = torch.randn(len(rows), 8, generator=source, dtype=torch.float64).cuda()
    first, second = (add_at(values.new_zeros(10, 8), rows, values) for _ in range(2))
    assert first.equal(second)
    torch.testing.assert_close(first, values.new_zeros(10, 8).index_add_(0, rows, values))
