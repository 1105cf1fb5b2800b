import sys

import cloudpickle
import joblib
import numpy as np
import pytest
import torch
from opened_models import open_model
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import nn

from extractlab.data.dataset import Dataset
from extractlab.errors import InputError
from extractlab.models.architectures.mlp import mlp
from extractlab.models.options import ModelOptions

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE, GRAPES = load_wine(return_X_y=True, as_frame=True)
X = torch.tensor(TABLE.to_numpy())
WINE = Dataset(X, torch.tensor(GRAPES.to_numpy()), "wine")
NAMES = np.array(["barolo", "grignolino", "barbera"])[GRAPES]
NETWORK = mlp((13, 6, 3), slope=0.2).requires_grad_(False).eval()
PLAIN, TRUSTING = ModelOptions(), ModelOptions(trust_pickle=True)


def fitted(last=None):
    return make_pipeline(StandardScaler(), last or LogisticRegression()).fit(TABLE, NAMES)


def opened(source, options=PLAIN):
    """As a Ray worker gets it."""
    return cloudpickle.loads(cloudpickle.dumps(open_model(source, options, WINE)))


def trusted(source):
    with pytest.raises(InputError, match="--trust-pickle"):
        open_model(source, PLAIN, WINE)
    return opened(source, TRUSTING)


def assert_is_network(victim):
    for rows in (X, X[:1], X[:0]):
        torch.testing.assert_close(victim.logits(rows).float(), NETWORK(rows.float()), atol=1e-4, rtol=1e-5)


def assert_is_estimator(victim, estimator):
    assert victim.class_names == tuple(estimator.classes_)
    np.testing.assert_allclose(victim.logits(X).softmax(1), estimator.predict_proba(TABLE), atol=1e-5)


@pytest.mark.parametrize("batch", [None, torch.export.Dim("rows", min=3, max=50)])
def test_an_exported_program_takes_any_number_of_rows(tmp_path, batch):
    program = torch.export.export(NETWORK, (X[:7].float(),), dynamic_shapes=batch and ({0: batch},))
    torch.export.save(program, tmp_path / "model.pt2")
    victim = trusted(tmp_path / "model.pt2")
    assert_is_network(victim)
    assert (victim.slope, victim.notes) == (0.2, ())
    assert_is_network(opened(program.module()))
    assert open_model(program, PLAIN, None).fingerprint == victim.fingerprint


def test_a_program_exported_in_training_mode_is_pointed_out():
    program = torch.export.export(nn.Sequential(nn.Dropout(), NETWORK), (X[:7].float(),))
    assert "training mode" in open_model(program, PLAIN, WINE).notes[0]


def test_torchscript_and_joblib_need_trust(tmp_path):
    torch.jit.script(nn.Sequential(nn.Dropout(), NETWORK)).save(tmp_path / "model.pt")
    assert_is_network(trusted(tmp_path / "model.pt"))
    assert_is_network(opened(torch.jit.trace(NETWORK, X[:2].float())))
    frozen = opened(torch.jit.freeze(torch.jit.script(nn.Sequential(NETWORK).eval())))
    torch.testing.assert_close(frozen.logits(X).float(), NETWORK(X.float()))
    joblib.dump(estimator := fitted(), tmp_path / "model.joblib")
    assert_is_estimator(trusted(tmp_path / "model.joblib"), estimator)


def onnx_network(batch):
    onnx = pytest.importorskip("onnx")
    helper, weights = onnx.helper, NETWORK.state_dict()
    nodes = [
        helper.make_node("Gemm", ["x", "0.weight", "0.bias"], ["z"], transB=1),
        helper.make_node("LeakyRelu", ["z"], ["h"], alpha=0.2),
        helper.make_node("Gemm", ["h", "2.weight", "2.bias"], ["logits"], transB=1),
    ]
    x, *answers = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, width])
        for name, width in (("x", 13), ("h", 6), ("logits", 3))
    )
    constants = [onnx.numpy_helper.from_array(value.numpy(), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "mlp", [x], answers, constants)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize("batch", [1, 7, "rows"])
def test_onnx_takes_any_number_of_rows_and_brings_its_weights_along(tmp_path, batch, monkeypatch):
    model, path = onnx_network(batch), tmp_path / "model.onnx"
    sys.modules["onnx"].save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    victim = opened(path)
    (tmp_path / "weights").unlink()
    assert_is_network(victim)
    with pytest.raises(InputError, match="damaged"):
        opened(path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"extractlab\[onnx\]"):
        opened(path)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("last", [LogisticRegression(), MLPClassifier(4, max_iter=5, random_state=0)])
def test_onnx_from_scikit_learn_keeps_its_class_names(tmp_path, zipmap, last):
    skl2onnx, estimator = pytest.importorskip("skl2onnx"), fitted(last)
    model = skl2onnx.to_onnx(estimator, X[:1].float().numpy(), options={"zipmap": zipmap})
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert_is_estimator(opened(tmp_path / "model.onnx"), estimator)


def test_onnx_scores_follow_the_models_own_labels(tmp_path):
    skl2onnx, estimator = pytest.importorskip("skl2onnx"), SVC()
    estimator.fit(X.numpy(), np.where(GRAPES == 1, 7, 3))
    (tmp_path / "svc.onnx").write_bytes(
        skl2onnx.to_onnx(estimator, X[:1].float().numpy()).SerializeToString()
    )
    victim = opened(tmp_path / "svc.onnx")
    assert [int(victim.class_names[k]) for k in victim.label(X.numpy())] == list(estimator.predict(X.numpy()))


def test_mlflow_models_need_trust_only_where_they_can_run_code(new_store, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no MLflow database"):
        opened("models:/wine/1")
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", new_store(tmp_path / "store.db"))
    estimator, quick = fitted(MLPClassifier(4, max_iter=5, random_state=0)), {"pip_requirements": []}
    optimiser = ["sklearn.neural_network._stochastic_optimizers.AdamOptimizer"]
    with mlflow.start_run(experiment_id="0") as run:
        logged = mlflow.sklearn.log_model(
            estimator,
            name="model",
            registered_model_name="wine",
            serialization_format="skops",
            skops_trusted_types=optimiser,
            **quick,
        )
    for uri in (f"runs:/{run.info.run_id}/model", "models:/wine/1", logged.model_uri):
        assert_is_estimator(opened(uri), estimator)
    for uri in ("models:/wine/2", f"runs:/{run.info.run_id}/other"):
        with pytest.raises(InputError, match="Check the URI"):
            opened(uri)
    mlflow.sklearn.save_model(estimator, "pickled", serialization_format="cloudpickle", **quick)
    assert_is_estimator(trusted("pickled"), estimator)
    mlflow.pytorch.save_model(NETWORK, "torch", serialization_format="pickle", **quick)
    assert_is_network(trusted(tmp_path / "torch"))
    example = X[:4].float().numpy()
    mlflow.pytorch.save_model(NETWORK, "pt2", serialization_format="pt2", input_example=example, **quick)
    assert_is_network(trusted("pt2"))
    mlflow.onnx.save_model(onnx_network("rows"), "onnx", **quick)
    assert_is_network(opened("onnx/MLmodel"))
