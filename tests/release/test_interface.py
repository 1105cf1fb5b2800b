"""Programs that follow the release's docs keep working: its functions, flags and sweep files."""

import inspect
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from safetensors.torch import load_file
from torch import nn

import extractlab
from extractlab.cli import app

RECORDED = Path(__file__).parent / "fixtures/recorded"
INTERFACE, CHECKS, DRY_RUNS = (
    json.loads((RECORDED / f"{name}.json").read_bytes()) for name in ("interface", "checks", "dry-runs")
)
NOW_OPTIONAL = {
    ("extract", "input_dim"),
    ("check", "model"),
    ("check", "data"),
    ("check", "--model"),
}  # a URL can be the model
CHECK_TEXTS = ("model", "data", "notes", "warnings")


@pytest.fixture
def victim():
    network = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3)).double()
    network.load_state_dict(load_file("model.safetensors"))
    return network.requires_grad_(False)


def test_the_package_exports_the_same_names():
    assert set(extractlab.__all__) >= {"InputError", "ads_c", "audit", "check", "extract"}
    assert issubclass(extractlab.InputError, ValueError)


@pytest.mark.parametrize("name", INTERFACE["arguments"])
def test_a_function_keeps_its_arguments_and_needs_no_new_one(name):
    parameters = dict(inspect.signature(getattr(extractlab, name)).parameters)
    order = list(parameters)

    for place, (argument, kind, default) in enumerate(INTERFACE["arguments"][name]):
        now = parameters.pop(argument)
        optional = (name, argument) in NOW_OPTIONAL
        assert ("required" if now.default is now.empty else now.default) == (None if optional else default)
        assert now.kind.name in (kind, "POSITIONAL_OR_KEYWORD"), argument
        assert kind == "KEYWORD_ONLY" or order[place] == argument
    assert all(new.default is not new.empty or new.kind == new.VAR_KEYWORD for new in parameters.values())


@pytest.mark.parametrize("name", INTERFACE["flags"])
def test_a_command_keeps_its_flags_and_needs_no_new_one(name):
    options = typer.main.get_command(app).commands[name].params
    flags = {
        flag: option
        for option in options
        for flag in (option.opts if option.param_type_name == "option" else ["argument"])
    }

    for flag, then in INTERFACE["flags"][name].items():
        now = flags[flag]
        required = then["required"] and (name, flag) not in NOW_OPTIONAL
        assert (now.default, now.required) == (then["default"], required), flag
        assert (0 if getattr(now, "is_flag", False) else now.nargs) == then["values"], flag
        assert [getattr(getattr(now, "type", now), end, None) for end in ("min", "max")] == then["range"], (
            flag
        )
    assert not [flag for flag in flags.keys() - INTERFACE["flags"][name].keys() if flags[flag].required]


def facts(check):
    """The fields of a recorded check that are neither wording nor a time."""
    return {name: value for name, value in check.items() if name not in (*CHECK_TEXTS, "seconds_per_row")}


@pytest.mark.parametrize("name", CHECKS)
def test_check_reads_a_model_and_its_data_as_before(name, cli, assert_keeps):
    then = CHECKS[name]["json"]

    now = json.loads(cli(f"{CHECKS[name]['command']} --json"))

    assert now.keys() >= then.keys()
    assert_keeps(now, facts(then), 1e-9)


def test_the_check_function_takes_the_flags_as_keywords_and_returns_the_fields():
    then = CHECKS["preprocessed"]["json"]
    reading = {"activation": "tanh", "scale": 2, "mean": 3, "std": 0.25, "outputs": "logits"}

    now = extractlab.check(
        "model.safetensors",
        "rows.csv",
        target="species",
        arch=None,
        layout=None,
        trust_pickle=False,
        **reading,
    )

    for field in facts(then).keys() - {"format_version"}:
        value = getattr(now, field)
        assert (list(value) if isinstance(value, tuple) else value) == then[field], field


def test_the_check_function_takes_python_objects(victim):
    rows, accuracy = np.load("rows.npz"), CHECKS["table"]["json"]["accuracy"]

    assert extractlab.check(victim, (rows["x"], rows["y"])).accuracy == accuracy
    assert extractlab.check(victim, pd.read_csv("rows.csv"), target="species").accuracy == accuracy


def test_ads_c_serves_the_same_probabilities(recorded):
    then = {name: torch.tensor(value, dtype=torch.float64) for name, value in recorded("ads_c").items()}
    logits, penalty = then["logits"], then["penalty"]

    torch.testing.assert_close(extractlab.ads_c(logits, penalty), then["default"])
    torch.testing.assert_close(
        extractlab.ads_c(logits, penalty, strength=0.5, floor=0.2), then["strength=0.5, floor=0.2"]
    )
    assert extractlab.ads_c(logits.float(), penalty.float()).dtype == torch.float64


def test_the_extract_function_copies_a_network_within_its_budget_and_bounds(victim):
    sent, inputs = [], np.load("rows.npz")["x"]

    def label(x):
        assert x.dtype == np.float64 and np.abs(x).max() <= 6
        sent.append(len(x))
        return victim(torch.tensor(x)).argmax(dim=1).numpy()

    copy = extractlab.extract(
        label,
        input_dim=8,
        seed=1,
        max_queries=300_000,
        bounds=(-6, 6),
        inputs=inputs,
        workers=0,
        device="cpu",
        cross_layer=False,
    )

    assert (copy.status, copy.agreement, copy.modelled) == ("exact", 1, True)
    assert (tuple(copy.widths), copy.slope) == ((6,), 0)
    assert copy.reason
    assert copy.queries == sum(sent) == sum(stage.queries for stage in copy.stages) <= 300_000
    assert all(stage.name and stage.seconds >= 0 for stage in copy.stages)
    assert [(layer.geometric, layer.persistent, layer.trained) for layer in copy.layers] == [(6, 0, 0)]
    assert isinstance(copy.model, nn.Sequential)
    x = torch.from_numpy(inputs)
    assert torch.equal(copy.model(x).argmax(dim=1), victim(x).argmax(dim=1))


@pytest.mark.parametrize(
    "call",
    [
        lambda: extractlab.audit("model.safetensors", "rows.npz", quick=True, thorough=True),
        lambda: extractlab.audit("model.safetensors", "rows.npz", seed=-1),
        lambda: extractlab.check("absent.safetensors", "rows.npz"),
        lambda: extractlab.extract(np.argmax, 0),
        lambda: extractlab.ads_c(torch.zeros(2, 3), torch.zeros(2, 3), strength=-1),
    ],
    ids=["audit effort", "audit seed", "check", "extract", "ads_c"],
)
def test_a_wrong_value_raises_input_error(call):
    with pytest.raises(extractlab.InputError):
        call()


@pytest.mark.parametrize(
    "line",
    [
        "check --model absent.safetensors --data rows.npz",
        "defend --model model.safetensors --data rows.npz --defense unheard-of",
        "report sweeps",
        "serve absent --port 0",
    ],
)
def test_a_wrong_input_exits_with_status_2(line, cli):
    assert cli(line, status=2)


@pytest.mark.parametrize("line", DRY_RUNS)
def test_a_sweep_file_lists_as_many_trials(line, cli):
    assert len(cli(line).split()) == DRY_RUNS[line]
