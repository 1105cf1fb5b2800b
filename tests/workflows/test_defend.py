"""`extractlab defend` on real MLflow, and the bundle that an audit leaves."""

import json
import stat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

from extractlab.analysis.defense_cost import predict_cost
from extractlab.analysis.findings import Findings, Page
from extractlab.analysis.price_list import PriceList
from extractlab.cli import app
from extractlab.data.dataset import Dataset
from extractlab.defenses.bundle import Bundle, load_bundle
from extractlab.defenses.guard.buckets import BANDS
from extractlab.defenses.registry import make_defense
from extractlab.defenses.secret import find_secret
from extractlab.defenses.serving import AS_IT_IS, DECISION, LABELS, Serving
from extractlab.errors import InputError
from extractlab.evaluation.goals import Baseline
from extractlab.evaluation.task import Metric, Task, TaskOptions
from extractlab.models.victim import Victim
from extractlab.progress import Progress
from extractlab.tracking.bundles import locate_bundle
from extractlab.workflows.audit.recommended import with_bundle
from extractlab.workflows.defend import choose_protection, defend_sources
from extractlab.workflows.opening import Sources
from extractlab.workflows.subject import Networks, prepare

RELAXED = ("--enforcement", "0.5", "--bounds", "-1", "1", "--out", "first", "--register", "tiny@live")


@pytest.fixture(scope="module")
def owner(user_files, new_store, tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("defend"), tmp_path_factory.mktemp("home")
    files = ["--model", str(user_files.model), "--data", str(user_files.data)]

    def run(*options):
        result = CliRunner().invoke(app, ["defend", *files, *options], catch_exceptions=False)
        assert result.exit_code == 0
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_TRACKING_URI", new_store(folder / "mlflow.db"))
        patch.setenv("XDG_DATA_HOME", str(home))
        patch.delenv("EXTRACTLAB_SECRET", raising=False)
        yield SimpleNamespace(run=run, first=run(*RELAXED), folder=folder, home=home, client=MlflowClient())


def read_secret(source):
    return find_secret(load_bundle(locate_bundle(source)).id)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_cost_is_printed_and_logged(owner):
    metrics = owner.client.get_run(owner.client.get_model_version("tiny", "1").run_id).data.metrics
    words = " ".join(owner.first.stdout.split())
    assert metrics["served_accuracy"] < metrics["victim_accuracy"]
    assert f"Accuracy {metrics['victim_accuracy']:.1%} {metrics['served_accuracy']:.1%}" in words
    assert f"Served KL 0.000 {metrics['served_kl']:.3f}" in words
    for phrase in ("by the bounds", "by the defense", "Calibration error", "below 0.9 confidence"):
        assert phrase in words
    assert "Label-only attackers get the same labels as honest clients" in words


def test_the_bundle_has_a_guard_and_none_of_the_rows(owner, user_files):
    assert "cannot meter" in owner.first.stdout  # its relaxation changes labels at random
    assert "Guard:   calibrated" in owner.run("--labels-only", "--out", "guarded").stdout
    guard = load_bundle(owner.folder / "guarded").guard
    assert guard.unit > 0
    profile = guard.profile
    assert not np.isin([profile.mean, profile.spread, *profile.components], user_files.x).any()


def test_the_default_floor_leaves_no_clean_answer_outside_the_meter(owner, user_files):
    printed = owner.run("--floor", "0.05", "--out", "wide").stdout
    assert "With --floor" not in owner.run("--out", "narrow").stdout
    wide, narrow = (load_bundle(owner.folder / name) for name in ("wide", "narrow"))
    assert wide.defense.floor == 0.05
    assert f"With --floor {narrow.defense.floor:g}," in printed
    with pytest.raises(InputError, match="differs in: floor"):
        owner.run("--out", "wide")

    rows = torch.as_tensor(user_files.x).double()
    labels = wide.victim.labels(rows)
    start, end = rows[labels == labels[0]][0], rows[labels != labels[0]][0]
    x = torch.lerp(start, end, torch.linspace(0, 1, 200_000, dtype=torch.float64)[:, None])

    def margins_of_clean_answers(bundle):
        answers = bundle.answer(x, margins=True)
        errors = (answers.probabilities.log() - bundle.victim.logits(x).log_softmax(dim=1)).abs().amax(dim=1)
        return answers.margins[errors < 1e-9] / bundle.guard.unit

    assert margins_of_clean_answers(wide).max() > BANDS[0]
    assert margins_of_clean_answers(narrow).max() < BANDS[1]


def test_the_cost_of_each_step_is_what_a_hand_count_gives():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2, dtype=torch.float64))
    network.load_state_dict({"0.weight": torch.eye(2), "0.bias": torch.zeros(2)})
    # A tie goes to class 0. Clipping makes one of the first row, and rounding of the next two.
    x = torch.tensor([[5, 9], [0.1, 0.2], [0.8, 1.1], [0, 3], [3, 0]], dtype=torch.float64)
    bundle = Bundle(Victim(network, "argmax"), make_defense(input_step=1.0), None, bounds=(0.0, 3.0))
    cost = predict_cost(bundle, Dataset(x, torch.tensor([1, 1, 1, 1, 0]), "rows"), b"", Task(Metric.ACCURACY))
    assert (cost.changed_by, cost.labels_changed) == ({"the bounds": 1, "input rounding": 2}, 3)
    assert (cost.undefended.accuracy, cost.served.accuracy) == (1, 0.4)
    assert (cost.undefended.low_confidence_share, cost.served.low_confidence_share) == (0.4, 0.6)


def test_every_uri_leads_to_the_bundle_and_its_secret(owner):
    uris = [line.split()[1] for line in owner.first.stdout.splitlines() if line.startswith("MLflow:")]
    assert uris[1:] == ["models:/tiny/1", "models:/tiny@live"]
    for uri in uris:
        assert load_bundle(locate_bundle(uri)).id == load_bundle(Path("first")).id
    assert read_secret(uris[-1]) == read_secret("first")
    with pytest.raises(InputError, match="could not fetch models:/tiny/9"):
        locate_bundle("models:/tiny/9")


def test_the_secret_is_private_and_in_no_output(owner, monkeypatch):
    secret = read_secret("first")
    (path,) = (path for path, data in contents(owner.home).items() if data == secret)
    assert (len(secret), stat.S_IMODE(path.stat().st_mode)) == (64, 0o600)
    assert not any(secret in data for data in (owner.first.output.encode(), *contents(owner.folder).values()))
    monkeypatch.setenv("XDG_DATA_HOME", str(owner.home / "another user"))
    with pytest.raises(InputError, match="set EXTRACTLAB_SECRET"):
        read_secret("first")
    monkeypatch.setenv("EXTRACTLAB_SECRET", secret.decode())
    assert read_secret("first") == secret


def test_the_same_command_keeps_the_bundle_and_another_is_refused(owner):
    before = contents("first")
    assert owner.run(*RELAXED).stdout == owner.first.stdout
    with pytest.raises(InputError, match=r"different bundle \(it differs in: strength"):
        owner.run(*RELAXED, "--strength", "1")
    with pytest.raises(InputError, match="not empty"):
        owner.run("--out", ".")
    assert contents("first") == before


def test_labels_only_needs_no_proxy_and_goes_under_runs(owner, user_files):
    assert "Served KL" not in owner.run("--labels-only", "--register", "tiny").stdout
    (folder,) = Path("runs").iterdir()
    assert {path.name for path in folder.iterdir()} == {"manifest.json", "victim.safetensors"}
    x = torch.from_numpy(user_files.x)
    answers = load_bundle(locate_bundle("models:/tiny/2")).answer(x)
    assert answers.probabilities is None
    assert torch.equal(answers.labels, user_files.network(x).argmax(dim=1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--defense fog", "no defense 'fog'"),
        ("--defense ads", "Give --strength"),
        ("--strength nan", "finite number"),
        ("--defense noise --floor 1", "does not apply"),
        ("--bounds 1 1", "LO below HI"),
        ("--labels-only --proxy mlp", "has no proxy"),
        ("--register a/b", "--register cannot be"),
        ("--register a@latest", "--register cannot be"),
    ],
)
def test_wrong_options_are_refused(owner, options, words):
    with pytest.raises(InputError, match=words):
        owner.run(*options.split(), "--out", "never")
    assert not Path("never").exists()


def bundle_for(serving, subject, penalty, folder):
    """What an audit that recommends `serving` says of its bundle."""
    prices = PriceList(points=(), baseline=Baseline(subject.task, None, None), servings=(serving.name,))
    findings = Findings(page=Page.AUDIT, results=(), price_list=prices)
    return with_bundle(findings, subject, [serving], penalty, folder).bundle


def test_a_function_is_refused_before_training_and_costs_an_audit_only_its_bundle(owner, user_files, capsys):
    sources = Sources(lambda x: user_files.network(torch.from_numpy(x)), user_files.data)
    with pytest.raises(InputError, match="cannot be stored in a bundle"):
        defend_sources(sources, choose_protection(None, None, {}, False, None), Path("never"), Progress())
    assert "Training" not in capsys.readouterr().err
    said = bundle_for(LABELS, prepare(sources, Networks(), 0, Progress()), None, Path("never"))
    assert said.startswith("This audit left no bundle")
    assert "as its own file" in said
    assert not Path("never").exists()


def test_an_audit_bundles_its_recommendation_with_the_datas_names(owner, user_files, tmp_path):
    import pandas as pd

    table = pd.DataFrame(user_files.x, columns=list("abcdefgh")).assign(
        kind=np.array(list("xyz"))[user_files.y]
    )
    subject = prepare(Sources(user_files.model, table, "kind"), Networks(), 0, Progress())
    penalty, ads_c = load_bundle(Path("first")).penalty, Serving(make_defense("ads-c", 7.0))
    said = bundle_for(ads_c, subject, penalty, tmp_path)
    assert f"is in {tmp_path}/bundle, and serves ADS-C at strength 7" in said
    bundle = load_bundle(tmp_path / "bundle")
    assert bundle.defense == make_defense("ads-c", 7.0, floor=bundle.defense.floor)
    assert bundle.defense.floor <= bundle.guard.unit * BANDS[1]
    assert (bundle.class_names, bundle.victim.inputs.names) == ((*"xyz",), (*"abcdefgh",))
    assert bundle.id != load_bundle(Path("first")).id
    assert bundle_for(ads_c, subject, penalty, tmp_path) == said
    for other, serves in ((LABELS, "labels only"), (AS_IT_IS, "probabilities")):
        assert f"bundle-{other.name}, and serves {serves}." in bundle_for(other, subject, penalty, tmp_path)
        assert load_bundle(tmp_path / f"bundle-{other.name}").labels_only == (other == LABELS)
    assert load_bundle(tmp_path / "bundle").id == bundle.id


def test_the_bundle_of_decisions_gives_only_the_decision_at_the_threshold(user_files, tmp_path):
    x, y = user_files.x, (user_files.y == 0).astype(int)
    model = LogisticRegression().fit(x, y)
    subject = prepare(Sources(model, (x, y), task=TaskOptions(threshold=0.2)), Networks(), 0, Progress())

    assert "serves decisions only" in bundle_for(DECISION, subject, None, tmp_path)

    answers = load_bundle(tmp_path / "bundle").answer(torch.from_numpy(x))
    assert answers.probabilities is None
    assert (
        answers.labels.tolist() == (model.predict_proba(x)[:, 1] >= 0.2).tolist() != model.predict(x).tolist()
    )


def test_any_setting_can_be_given_by_name(store, user_files):
    files = [
        "--model",
        str(user_files.model),
        "--data",
        str(user_files.data),
        "--held-out",
        "--out",
        "bundle",
    ]

    def run(*settings):
        flags = [f"--setting={each}" for each in settings]
        line = ["defend", *files, "--defense", "reverse-sigmoid", "--input-step", "0.5", *flags]
        return CliRunner().invoke(app, line, catch_exceptions=False).stdout

    assert "trained the model" not in run("strength=0.3", "gamma=0.4")
    stored = json.loads(Path("bundle/manifest.json").read_text())["defense"]
    assert (stored["strength"], stored["gamma"], stored["input_step"]) == (0.3, 0.4, 0.5)
    for setting, cause in [
        ("gamma", "a name and a number"),
        ("input-step=1", "input_step is given twice"),
        ("name=1", "reverse-sigmoid has no setting name"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(setting)
