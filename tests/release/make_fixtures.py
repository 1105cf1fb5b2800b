"""Makes fixtures/ with the code of release 0.1.0, which is commit 22c5606, and records what it answers.

The fixtures stand for files that users already have, so no later code may make them. To add one:

    mkdir /tmp/0.1.0 && git archive 22c5606 | tar -x -C /tmp/0.1.0
    PYTHONPATH=/tmp/0.1.0 python tests/release/make_fixtures.py /tmp/scratch [STEP ...]

The steps run in the scratch folder, which is laid out as a user's working folder and is then copied to
fixtures/. A scratch folder that does not exist starts as a copy of fixtures/, so one step can be made alone.
"""

import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import joblib
import numpy as np
import pandas as pd
import torch
import torchvision
from extractlab.models.blueprint import Blueprint
from extractlab.workflows.audit_plan import Effort
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from typer.main import get_command
from typer.testing import CliRunner

import extractlab
from extractlab.cli import app
from extractlab.errors import RunError
from extractlab.models.training import Recipe
from extractlab.runtime import ray_session
from extractlab.serve.deployment import build
from extractlab.serve.hosting import hosted
from extractlab.serve.settings import EndpointSettings

FIXTURES = Path(__file__).resolve().parent / "fixtures"
RELEASE = Path(extractlab.__file__).parents[1]
TABLE = "--model model.safetensors --data rows.csv --target species"
# Not kept: pickles, MLflow's store, which holds absolute paths, locks, and TensorBoard's files.
LEFT_OUT = ("pickles", "mlflow.db*", "mlruns", "*.lock", "*-journal", "__pycache__", "scratch")
# A larger file is kept in an archive, since many repeat themselves or each other.
LARGEST_LOOSE_BYTES = 16_000

FACTORY = '''"""A network with a skip connection, which no state dict describes."""

from torch import nn


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(x + self.inner(x).relu())


def make():
    return Residual()
'''

SWEEP_FILES = {
    "base.yaml": """\
format_version: 1
kind: distillation
data: {file: ../rows.npz}
teacher: {architecture: mlp, recipe: {epochs: 30}}
proxy: {recipe: {epochs: 10}}
student: {recipe: {epochs: 30}}
seeds: [0]
""",
    "undefended.yaml": """\
grids:
  - {attack: [soft, hard], defense: none, seeds: [0, 1]}
""",
    "defenses.yaml": """\
# Every defense, every setting and every attacker.
name: defenses
extends: [base.yaml, undefended.yaml]
grids:
  - {attack: [soft, hard], defense: [ads, ads-c], strength: [0.5, 20], seeds: [0, 1]}
  - {attack: [sharpen, denoiser], defense: ads-c, strength: 20}
  - {attack: smoothing, defense: ads-c, strength: 20, max_queries: 400}
  - {defense: [none], temperature: 4}
  - {defense: ads, strength: 20, temperature: 4}
  - {defense: ads-c, strength: 20, floor: 0.5}
  - {defense: ads-c, strength: 20, gate: 0.7}
  - {defense: ads-c, strength: 20, enforcement: 0.8}
  - {defense: ads-c, strength: 20, min_strength: 0.25}
  - {defense: ads-c, strength: 20, sacrifice: 1}
  - {defense: none, input_step: 0.5}
  - {defense: [rounding, top-k, mad, modelguard-w], strength: 1}
  - {defense: noise, strength: 0.2}
  - {defense: reverse-sigmoid, strength: 0.21, gamma: 0.3}
""",
    "pictures.yaml": """\
# Every key of a file's data, of a recipe and of the setup.
format_version: 1
kind: distillation
name: pictures
data:
  file: ../flat.npz
  image: {channels: 3, height: 8, width: 8, layout: HWC}
  test_share: 0.3
  train_rows: 60
  test_rows: 24
teacher:
  architecture: cnn
  recipe:
    epochs: 12
    learning_rate: 0.02
    batch_size: 16
    momentum: 0.8
    weight_decay: 1e-3
    warmup_epochs: 1
    crop_padding: 1
    flip: true
proxy: {architecture: cnn, recipe: {epochs: 2}, learns_from: teacher}
student: {architecture: cnn, recipe: {epochs: 5}}
holdout: 0.2
epsilon: 1e-3
setup_seed: 5
seeds: 3
grids:
  - {defense: none}
  - {defense: ads-c, strength: 2}
""",
    "some-fail.yaml": """\
name: some-fail
extends: base.yaml
teacher: {model: ../model.safetensors}
grids:
  - {defense: none}
  - {defense: none, input_step: 1.0e-320}  # rounding to it overflows
""",
    "all-fail.yaml": """\
name: all-fail
extends: base.yaml
teacher: {model: ../model.safetensors}
grids:
  - {defense: none, input_step: 1.0e-320}
""",
    "smoke.yaml": """\
name: smoke
extends: base.yaml
grids:
  - {defense: ads-c, strength: [1, 3], seeds: [0, 1]}
""",
    "named.yaml": """\
# The keys that only a public set and a pretrained network take. It is only listed, never run.
name: named
extends: base.yaml
data: {name: cifar10, root: sets, download: false, train_rows: 1_000}
teacher: {architecture: resnet50-pretrained, weights: ../model.safetensors}
proxy: {architecture: resnet20, learns_from: labels}
student: {architecture: resnet18}
epsilon: calibrated
grids:
  - {attack: hard, defense: ads, strength: [1e-2, 1, 2.5e+3], max_queries: [1e2, 500]}
""",
    "extraction.yaml": """\
# Every key of an extraction sweep's grid.
format_version: 1
kind: extraction
victim: {model: ../model.safetensors, data: ../rows.npz, bounds: [-6, 6], seed: 2}
grid:
  seeds: [0]
  max_queries: [1500, 1e5]
  cross_layer: [true, false]
  replicas: 2
  marks_per_parameter: 1.5
  growth_steps: 4
  tail_steps: 200
""",
}

ROWS, PICTURES = "--data rows.csv --target species", "--data pictures.npz"
# Every defense and setting, and every way to store a victim.
BUNDLES = {
    "ads-c": TABLE,
    "relaxed": f"{TABLE} --defense ads-c --strength 9 --floor 0.3 --temperature 2 --gate 0.9 "
    "--enforcement 0.5 --min-strength 0.1 --sacrifice 0.5 --seed 3",
    "ads": f"{TABLE} --defense ads --strength 2",
    "mad": f"{TABLE} --defense mad",
    "noise": f"{TABLE} --defense noise",
    "labels": f"{TABLE} --labels-only --bounds -1 1 --input-step 0.5",
    "preprocessed": f"{TABLE} --activation leaky-relu:0.2 --scale 2 --mean 0.1 --std 0.5 --outputs logits "
    "--defense reverse-sigmoid --gamma 0.3",
    "onnx": f"--model model.onnx {ROWS} --defense modelguard-w",
    "factory": f"--model residual.safetensors --arch residual:make {ROWS} --defense top-k --strength 2",
    "standardised": "--model teacher.safetensors --data rows.npz --defense rounding --strength 2",
    "scikit-learn": f"--model pickles/pipeline.joblib --trust-pickle {ROWS} --defense none --temperature 3",
    "sequential": f"--model pickles/sequential.pt --trust-pickle {PICTURES} --layout NCHW --defense none",
    "cifar-resnet": f"--model resnet.safetensors {PICTURES} --mean .4,.5,.6 --std .2,.3,.4 --defense none",
    "torchvision": f"--model shufflenet.safetensors --arch shufflenet_v2_x0_5 {PICTURES} --defense none",
    "cnn-proxy": f"--model cnn.safetensors {PICTURES} --proxy cnn --strength 2",
    "demo": "--defense none --gate 0.8",
}
CHECKS = {
    "table": TABLE,
    "preprocessed": f"{TABLE} --activation tanh --scale 2 --mean 3 --std 0.25 --outputs logits",
    "onnx": f"--model model.onnx {ROWS}",
    "factory": f"--model residual.safetensors --arch residual.py:make {ROWS}",
    "layout": f"--model resnet.safetensors {PICTURES} --layout NCHW --mean .4,.5,.6 --std .2,.3,.4",
    "teacher": "--model teacher.safetensors --data rows.npz",
    "cnn": f"--model cnn.safetensors {PICTURES}",
}
KEYS = "open-0123456789abcdef unlimited\nmetered-0123456789abcdef 100  # a comment\n"


def command(line, fails=False):
    """Runs `extractlab LINE`, and gives what it printed."""
    started = time.perf_counter()
    result = CliRunner().invoke(app, shlex.split(line))
    if result.exit_code and not (fails and isinstance(result.exception, RunError)):
        raise RuntimeError(result.output) from result.exception
    print(f"{time.perf_counter() - started:5.1f} s  extractlab {line}", flush=True)
    return result.stdout


def record(name, value):
    path = Path(f"recorded/{name}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(value, indent=1, ensure_ascii=False)
    text = re.sub(r"\[[-+.e\d,\s]+\]", lambda numbers: " ".join(numbers[0].split()), text)
    path.write_text(f"{text}\n", encoding="utf-8")


def recorded(name):
    return json.loads(Path(f"recorded/{name}.json").read_text(encoding="utf-8"))


def run(name, line, fails=False, **more):
    """Runs a command that writes a folder, and records where that is."""
    before = set(Path("runs").glob("*"))
    printed = command(line, fails)
    (folder,) = re.findall(r"(?:--out |Report: +|Result: +)(runs/[^/\s]+)", f"{line} {printed}")[:1] or (
        set(Path("runs").glob("*")) - before
    )
    record(f"runs/{name}", {"command": line, "folder": str(folder), **more})
    return Path(folder)


def fitted(network, x, y, steps=150):
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    x = torch.as_tensor(x, dtype=next(network.parameters()).dtype)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(x), torch.as_tensor(y)).backward()
        optimiser.step()
    return network.eval()


def narrow_resnet():
    """The state dict of a CIFAR ResNet with one block in each stage."""
    parts = {"conv1": nn.Conv2d(3, 4, 3, bias=False), "bn1": nn.BatchNorm2d(4)}
    for stage, (before, after) in enumerate([(4, 4), (4, 8), (8, 16)], 1):
        for place, channels in enumerate((before, after), 1):
            parts[f"layer{stage}.0.conv{place}"] = nn.Conv2d(channels, after, 3, bias=False)
            parts[f"layer{stage}.0.bn{place}"] = nn.BatchNorm2d(after)
    parts["linear"] = nn.Linear(16, 3)
    return {
        f"{name}.{key}": value for name, part in parts.items() for key, value in part.state_dict().items()
    }


def repeating_shufflenet(pictures):
    """The state dict of torchvision's smallest classifier, with weights that repeat so that it compresses."""
    network, pattern = torchvision.models.shufflenet_v2_x0_5(num_classes=3), torch.randn(61) / 20
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data = pattern[torch.arange(layer.weight.numel()) % 61].view_as(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    network(pictures)  # sets the statistics, without which the signal dies out
    return network.state_dict()


def inputs():
    """The models and data that a user brings."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    y = rng.integers(3, size=240)
    x = (rng.normal(size=(3, 8))[y] + rng.normal(size=(240, 8))).round(2)
    table = pd.DataFrame(x, columns=[f"size_{letter}" for letter in "abcdefgh"])
    species = np.array(["ant", "bée", "cat"])[y]
    table.assign(species=species).to_csv("rows.csv", index=False)
    np.savez_compressed("rows.npz", x=x, y=y)
    network = fitted(nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3)).double(), x, y, 60)
    save_file(network.state_dict(), "model.safetensors")
    example = (torch.zeros(2, 8),)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(network.float(), example, "model.onnx", dynamo=False, **axes)
    deep = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3)).double()
    for depth in (0, 2, 4):  # each neuron is on for half of all N(0, 1) inputs
        nn.init.normal_(deep[depth].weight, std=0.5)
        deep[depth].bias.data -= deep[: depth + 1](torch.randn(2000, 8).double()).median(dim=0).values
    save_file(deep.state_dict(), "deep.safetensors")
    Path("residual.py").write_text(FACTORY)
    save_file(fitted(runpy.run_path("residual.py")["make"](), x, y, 30).state_dict(), "residual.safetensors")
    Path("pickles").mkdir(exist_ok=True)
    classifier = MLPClassifier((5,), solver="lbfgs", alpha=1.0, max_iter=2000, random_state=0)
    joblib.dump(make_pipeline(StandardScaler(), classifier).fit(table, species), "pickles/pipeline.joblib")

    y = np.arange(90) % 3
    pictures = (64 * np.eye(3)[y][:, None, None] + 48 * rng.integers(4, size=(90, 8, 8, 3))).astype(np.uint8)
    parts = {"x_train": pictures[:66], "y_train": y[:66], "x_test": pictures[66:], "y_test": y[66:]}
    np.savez_compressed("pictures.npz", **parts)
    np.savez_compressed("flat.npz", x=pictures.reshape(90, -1), y=y)
    scaled = torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255
    sequential = nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d((2, 2)), nn.Flatten(), nn.LayerNorm(16), nn.Dropout(0.1)),
        *(nn.Linear(16, 5, bias=False), nn.PReLU(), nn.Linear(5, 3), nn.Softmax(dim=1)),
    )
    torch.save(fitted(sequential, scaled, y, 20), "pickles/sequential.pt")
    save_file(narrow_resnet(), "resnet.safetensors")
    save_file(repeating_shufflenet(scaled), "shufflenet.safetensors")


def audits():
    run("audit", f"audit {TABLE} --quick --workers 0")


def extractions():
    run("extract", f"extract {TABLE} --seed 1 --bounds -6 6 --no-cross-layer --max-queries 300000")
    line, folder = "extract --model deep.safetensors", Path("runs/extract-killed")
    with subprocess.Popen([sys.executable, "-m", "extractlab", *shlex.split(line), "--out", folder]) as child:
        while child.poll() is None and not _is_within_a_later_round(folder / "rounds"):
            time.sleep(0.002)
        child.kill()
    assert not (folder / "result.json").exists()
    stages, sent = _saved_stages(folder / "rounds")
    killed = {"command": f"{line} --out {folder}", "folder": str(folder), "saved": stages, "sent": sent}
    record("runs/extract-killed", killed)


def _saved_stages(rounds):
    with safe_open(rounds / "state.safetensors", "pt") as file:
        costs = json.loads(file.metadata()["notes"])["costs"]
    sent = int((rounds / "queries.txt").read_text().split()[1])
    return {cost["name"]: cost["queries"] for cost in costs}, sent


def _is_within_a_later_round(rounds):
    """Whether a round has been saved with what was read from it, and queries have been sent since."""
    if not (rounds / "state.safetensors").exists():
        return False
    with safe_open(rounds / "state.safetensors", "pt") as file:
        read = any(memo["sizes"] for memo in json.loads(file.metadata()["notes"])["memos"])
    stages, sent = _saved_stages(rounds)
    return read and sent > sum(stages.values())


def sweeps():
    Path("sweeps").mkdir(exist_ok=True)
    for name, text in SWEEP_FILES.items():
        Path("sweeps", name).write_text(text)
    lines = [
        f"sweep sweeps/{name}.yaml --dry-run" for name in ("defenses", "pictures", "named", "extraction")
    ]
    record("dry-runs", {line: len(command(line).split()) for line in lines})

    folder = run("sweep", "sweep sweeps/defenses.yaml")
    shutil.copy(folder / "networks/teacher.safetensors", "teacher.safetensors")
    command("sweep sweeps/pictures.yaml --out scratch/pictures")
    shutil.copy("scratch/pictures/networks/teacher.safetensors", "cnn.safetensors")
    run("sweep-extraction", "sweep sweeps/extraction.yaml")
    shutil.rmtree(run("sweep-smoke", "sweep sweeps/smoke.yaml --smoke --cache cache --trials-per-gpu 2"))
    for name in ("some-fail", "all-fail"):
        run(f"sweep-{name}", f"sweep sweeps/{name}.yaml --out runs/sweep-{name}", fails=True)


def bundles():
    made = {}
    for name, flags in BUNDLES.items():
        line = f"defend {flags} --out bundles/{name}"
        command(line)
        made[name] = line
    printed = command(f"defend {TABLE} --defense rounding")
    record("defend", {"bundles": made, "default": re.search(r"Bundle: +(\S+)", printed)[1]})


@contextmanager
def serving(models, keys):
    with hosted(build(EndpointSettings(models=models, keys=keys))) as url:
        yield url


def answers():
    """What each bundle serves, and a ledger in which one key has spent some of its rows."""
    shutil.copytree(RELEASE / "serve", "serve", dirs_exist_ok=True)
    Path("keys.txt").write_text(KEYS)
    Path("keys.txt.ledger").unlink(missing_ok=True)
    models = {name: f"bundles/{name}" for name in BUNDLES}
    models["recommended"] = f"{recorded('runs/audit')['folder']}/bundle"
    models["adjusted"] = {"bundle": "bundles/ads-c", "labels_only": True, "bounds": [0, 9], "input_step": 2}
    rows = {
        8: np.load("rows.npz")["x"][:24],
        64: np.random.default_rng(0).integers(17, size=(3, 64)) / 16,
        192: np.load("pictures.npz")["x_test"][:3].reshape(3, -1),
    }
    served = {}
    with serving(models, "keys.txt") as url, httpx.Client(base_url=url, timeout=120) as client:
        client.headers["X-API-Key"] = KEYS.split()[0]
        for name in models:
            metadata = client.get(f"/v2/models/{name}").raise_for_status().json()
            width = int(np.prod(metadata["inputs"][0]["shape"][1:]))
            answer = client.post(f"/predict?model={name}", json={"input": rows[width].tolist()})
            served[name] = {"width": width, "metadata": metadata, "answer": answer.raise_for_status().json()}
        server = client.get("/v2").json()
        client.headers["X-API-Key"] = KEYS.split()[2]
        client.post("/predict?model=ads-c", json={"input": [[0] * 8] * 60}).raise_for_status()
    rows = {width: x.tolist() for width, x in rows.items()}
    record("served", {"models": models, "rows": rows, "server": server, "served": served})


def endpoints():
    keys = Path("scratch/keys.txt")
    keys.parent.mkdir(exist_ok=True)
    keys.write_text("open-0123456789abcdef unlimited\nshort-0123456789abcdef 14000\n")
    with serving({"ads-c": "bundles/ads-c", "labels": "bundles/labels"}, keys) as root:
        url = f"{root}/v2/models/ads-c"
        os.environ["EXTRACTLAB_API_KEY"] = "open-0123456789abcdef"
        run("audit-url", f"audit --url {url} {ROWS} --max-queries 60000", url=url)
        labels = f"{root}/v2/models/labels"
        run("audit-url-labels", f"audit --url {labels} {ROWS} --quick --max-queries 2000", url=labels)
        os.environ["EXTRACTLAB_API_KEY"] = "short-0123456789abcdef"
        run("extract-url-cut", f"extract --url {url} {ROWS} --seed 1 --max-queries 60000", url=url)


class Function:
    """The table's model as a function."""

    def __init__(self):
        self.weights = {key: value.numpy() for key, value in load_file("model.safetensors").items()}

    def __call__(self, x):
        hidden = np.maximum(x @ self.weights["0.weight"].T + self.weights["0.bias"], 0)
        return hidden @ self.weights["2.weight"].T + self.weights["2.bias"]


def pictures_audit():
    """An audit that cannot try the extraction."""
    run("audit-pictures", f"audit --model cnn.safetensors {PICTURES} --quick --out runs/audit-pictures")


def out_of_memory(*_):
    raise MemoryError("out of memory")


def function_audits():
    """An audit that can leave no bundle, and one that has no verdict because a trial failed."""
    options = {"quick": True, "max_queries": 1500, "workers": 0}
    extractlab.audit(Function(), "rows.npz", out="runs/audit-function", **options)
    left_out = shutil.ignore_patterns("soft_none_0_seed1.json", "findings.json", "results.csv", "tune")
    shutil.copytree("runs/audit-function", "runs/audit-incomplete", ignore=left_out)
    with suppress(RunError), patch("extractlab.workflows.audit.run_distillation", out_of_memory):
        extractlab.audit(Function(), "rows.npz", out="runs/audit-incomplete", **options)
    for folder in ("runs/audit-function", "runs/audit-incomplete"):
        record(folder, {"folder": folder})


def thorough():
    """Its 345 students may train briefly, since the folder does not record for how long they did."""
    flags = "--thorough --max-queries 60000 --workers 0 --out runs/audit-thorough"
    student_and_proxy = Blueprint(recipe=Recipe(epochs=40)), Blueprint()
    with patch.object(Effort, "blueprints", return_value=student_and_proxy):
        run("audit-thorough", f"audit {TABLE} {flags}")


def interface():
    """The flags, the functions' arguments, and what `check` and `ads_c` answer."""
    flags = {
        name: {
            option.opts[0] if option.param_type_name == "option" else "argument": {
                "default": option.default,
                "required": option.required,
                "values": 0 if getattr(option, "is_flag", False) else option.nargs,
                "range": [getattr(getattr(option, "type", option), end, None) for end in ("min", "max")],
            }
            for option in each.params
        }
        for name, each in get_command(app).commands.items()
    }
    arguments = {
        name: [
            [each.name, each.kind.name, "required" if each.default is each.empty else each.default]
            for each in inspect.signature(getattr(extractlab, name)).parameters.values()
            if each.kind != each.VAR_KEYWORD
        ]
        for name in ("audit", "check", "extract", "ads_c")
    }
    record("interface", {"flags": flags, "arguments": arguments})
    checks = {
        name: {
            "command": f"check {flags}",
            "json": json.loads(command(f"check {flags} --json")),
        }
        for name, flags in CHECKS.items()
    }
    record("checks", checks)
    logits, penalty = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 6, 4)).round(2))
    served = {
        "default": extractlab.ads_c(logits, penalty).tolist(),
        "strength=0.5, floor=0.2": extractlab.ads_c(logits, penalty, 0.5, 0.2).tolist(),
    }
    record("ads_c", {"logits": logits.tolist(), "penalty": penalty.tolist(), **served})


def collect():
    """Copy the scratch folder to fixtures/, without the reports, which every test draws again."""
    shutil.rmtree(FIXTURES, ignore_errors=True)
    shutil.copytree(".", FIXTURES, ignore=shutil.ignore_patterns(*LEFT_OUT))
    for folder in FIXTURES.glob("runs/*/tune"):
        shutil.rmtree(folder)
    for result in FIXTURES.rglob("result.json"):  # an exact copy is never resumed, and its state is large
        if json.loads(result.read_text())["status"] == "exact":
            (result.parent / "rounds/state.safetensors").unlink(missing_ok=True)
    for page in FIXTURES.glob("runs/*/report.html"):
        page.unlink()
    for path in FIXTURES.glob("runs/sweep-*/sweep.json"):  # it holds its data's absolute path
        path.write_text(path.read_text().replace(str(Path.cwd()), "/home/user"))
    for path in filter(Path.is_file, FIXTURES.rglob("*")):
        found = [
            place for place in (Path.cwd(), RELEASE, sys.prefix) if os.fsencode(place) in path.read_bytes()
        ]
        assert not found, f"{path} names {found}"
    pack("audit-thorough", FIXTURES.glob("runs/audit-thorough"))
    large = (path for path in FIXTURES.rglob("*.safetensors") if path.stat().st_size > LARGEST_LOOSE_BYTES)
    pack("tensors", sorted(large, key=lambda path: (path.stat().st_size, path)))


def pack(name, paths):
    """Move files and folders of fixtures/ into the archive fixtures/NAME.tar.xz."""
    if not (paths := list(paths)):
        return
    with tarfile.open(FIXTURES / f"{name}.tar.xz", "w:xz") as archive:
        for path in paths:
            archive.add(path, path.relative_to(FIXTURES), filter=_without_owner)
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


STEPS = (
    *(inputs, audits, extractions, sweeps, bundles, answers, endpoints),
    *(interface, pictures_audit, function_audits, thorough),
)


def main(scratch, *names):
    if not (scratch := Path(scratch)).exists():
        shutil.copytree(FIXTURES, scratch)
        for archive in list(scratch.glob("*.tar.xz")):
            shutil.unpack_archive(archive, scratch, filter="data")
            archive.unlink()
    os.chdir(scratch)
    os.environ |= {"XDG_DATA_HOME": str(Path("share").absolute()), "COLUMNS": "1000", "OMP_NUM_THREADS": "1"}
    os.environ |= {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    torch.set_num_threads(1)
    steps = {step.__name__: step for step in STEPS}
    with ray_session():
        for name in names or steps:
            steps[name]()
            collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
