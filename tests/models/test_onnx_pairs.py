import copy

import numpy as np
import pytest
import torch
from opened_models import open_model
from sklearn.datasets import make_blobs
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.svm import SVC, NuSVC

from extractlab.data.dataset import Dataset
from extractlab.errors import InputError
from extractlab.models.options import ModelOptions

pytestmark = pytest.mark.filterwarnings("ignore")

TENSORS = {"options": {"zipmap": False}}


def exported(estimator, classes, **options):
    x, y = make_blobs(120, 4, centers=classes, cluster_std=2, random_state=0)
    x = x.astype(np.float32)
    return pytest.importorskip("skl2onnx").to_onnx(estimator.fit(x, y), x[:1], **options), x, y


def opened(model, x, y, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return open_model(
        folder / "model.onnx", ModelOptions(), Dataset(torch.tensor(x), torch.tensor(y), "rows")
    )


@pytest.mark.parametrize("shape", ["ovo", "ovr"])
@pytest.mark.parametrize(
    ("kind", "classes", "options"),
    [(SVC, 3, {}), (NuSVC, 5, TENSORS), (SVC, 3, TENSORS), (SVC, 4, {**TENSORS, "target_opset": 11})],
)
def test_scores_of_pairs_become_scikit_learns_scores_of_classes(tmp_path, shape, kind, classes, options):
    estimator = kind(decision_function_shape=shape)
    model, x, y = exported(estimator, classes, **options)
    victim = opened(model, x, y, tmp_path)
    expected = copy.copy(estimator).set_params(decision_function_shape="ovr").decision_function(x)
    np.testing.assert_allclose(victim.logits(torch.tensor(x)), expected, atol=1e-4)
    assert any("pairs of classes" in note for note in victim.notes) == (shape == "ovo")


@pytest.mark.parametrize(
    "estimator",
    [
        SVC(decision_function_shape="ovo", probability=True, random_state=0),
        OneVsOneClassifier(SVC()),
        OneVsRestClassifier(SVC()),
    ],
)
def test_other_machines_keep_their_scores(tmp_path, estimator):
    model, x, y = exported(estimator, 3)
    victim = opened(model, x, y, tmp_path)
    session = pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString())
    assert (victim.label(x) == session.run(None, {"X": x})[0].ravel()).mean() > 0.98
    assert not any("pairs of classes" in note for note in victim.notes)


def test_a_softmax_over_pairs_is_refused(tmp_path):
    model, x, y = exported(SVC(decision_function_shape="ovo"), 3)
    (machine,) = (node for node in model.graph.node if node.op_type == "SVMClassifier")
    next(item for item in machine.attribute if item.name == "post_transform").s = b"SOFTMAX"
    with pytest.raises(InputError, match="scores pairs of classes"):
        opened(model, x, y, tmp_path)


def test_more_pairs_than_the_classes_that_name_them_are_refused(tmp_path):
    with pytest.raises(InputError, match="scores pairs of classes"):
        opened(*exported(SVC(decision_function_shape="ovo"), 4), tmp_path)
