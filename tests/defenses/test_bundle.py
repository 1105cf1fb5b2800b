"""What a bundle answers, and what it does with a folder that is not as it wrote it."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from extractlab.defenses.bundle import Bundle, load_bundle, save_bundle
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import Penalty
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.registry import make_defense, usual_defenses
from extractlab.errors import InputError
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.architectures.mlp import mlp
from extractlab.models.victim import Victim
from extractlab.rows.numbers import Numbers

SECRET = b"a secret"
ROWS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
VICTIM = Victim(mlp((4, 8, 3), seed=1, dtype=torch.float64), "tiny")
PENALTY = Penalty(*(Blueprint().build(ROWS, 3, seed, torch.float64).eval() for seed in (1, 2)), 0.1)
SHAPED = replace(VICTIM, inputs=Numbers(shape=(2, 2)))
BUNDLE = Bundle(SHAPED, make_defense("ads-c", 3.0), PENALTY, False, (-2.0, 2.0), ("a", "b", "<c>"))
DEFENSES = (
    *(
        UNDEFENDED,
        make_defense(temperature=4.0),
        make_defense("ads", 3.0),
        make_defense("ads-c", 3.0),
        *usual_defenses(),
    ),
    *(make_defense("ads-c", 30.0, floor=0.0, gate=0.5), make_defense("ads-c", 3.0, input_step=0.5)),
    *(make_defense("ads-c", 3.0, **{name: 0.5}) for name in ("enforcement", "min_strength", "sacrifice")),
)


@pytest.mark.parametrize("defense", DEFENSES, ids=lambda each: f"{each.name} {each.strength} {each.variant}")
def test_a_stored_bundle_serves_what_an_audit_measures(defense, tmp_path):
    save_bundle(Bundle(VICTIM, defense, PENALTY), tmp_path)
    bundle = load_bundle(tmp_path)
    expected = Pipeline(VICTIM.logits, defense, PENALTY, SECRET).serve(ROWS).probabilities
    assert torch.equal(bundle.answer(ROWS, SECRET).probabilities, expected)
    assert bundle.answer(ROWS[:0], SECRET).probabilities.shape == (0, 3)


@given(
    st.sampled_from(DEFENSES),
    st.sampled_from([None, (-1.0, 1.0)]),
    st.lists(st.lists(st.floats(-50, 50), min_size=4, max_size=4), min_size=1, max_size=4),
)
def test_a_row_gets_the_same_answer_alone_and_its_label_is_the_argmax(defense, bounds, values):
    bundle, x = Bundle(VICTIM, defense, PENALTY, bounds=bounds), torch.tensor(values, dtype=torch.float64)
    together = bundle.answer(x, SECRET)
    alone = torch.cat([bundle.answer(row[None], SECRET).probabilities for row in x])
    torch.testing.assert_close(alone, together.probabilities, rtol=0, atol=1e-9)
    assert torch.equal(together.probabilities.argmax(dim=1), together.labels)
    for bare in (
        bundle.answer(x, SECRET, probabilities=False),
        replace(bundle, labels_only=True).answer(x, SECRET),
    ):
        assert bare.probabilities is None
        assert torch.equal(bare.labels, together.labels)


@given(st.sampled_from([each for each in DEFENSES if each.keeps_label]), st.integers(-2, 2), st.floats(-9, 9))
def test_ties_and_near_ties_keep_the_victims_label(defense, bits, top):
    network = torch.nn.Sequential(torch.nn.Linear(4, 3, dtype=torch.float64))
    network.load_state_dict({"0.weight": torch.eye(3, 4), "0.bias": torch.zeros(3)})
    x = torch.tensor([[top - 1, top, top * (1 + bits * 2**-52), 0.0]], dtype=torch.float64)
    answers = Bundle(Victim(network, "ties"), defense, PENALTY).answer(x)
    assert answers.labels == answers.probabilities.argmax(dim=1) == x[:, :3].argmax(dim=1)


def test_a_float32_network_labels_a_row_on_its_boundary_alone_as_in_a_batch():
    bundle = Bundle(Victim(mlp((64, 32, 32, 10)), "float32"), UNDEFENDED, None)
    low, high = 9 * torch.randn(2, 300, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    labels = bundle.answer(low).labels
    for _ in range(40):
        middle = (low + high) / 2
        same = (bundle.answer(middle).labels == labels)[:, None]
        low, high = middle.where(same, low), high.where(same, middle)
    assert (bundle.answer(high).labels != labels).sum() > 100
    assert torch.equal(torch.cat([bundle.answer(row).labels for row in low.split(1)]), labels)


def test_inputs_are_clipped_and_then_rounded():
    bundle = Bundle(VICTIM, make_defense(input_step=1.0), None, bounds=(-0.8, 2.2))
    seen = VICTIM.logits(torch.tensor([[-1.0, 2.0, 0.0, 1.0]])).softmax(dim=1)
    torch.testing.assert_close(bundle.answer(torch.tensor([[-9.0, 1e30, 0.4, 0.6]])).probabilities, seen)


def test_the_mask_follows_the_secret_and_is_not_drawn_without_one():
    bundle = Bundle(VICTIM, make_defense("ads-c", 30.0, enforcement=0.5), PENALTY)
    assert not torch.equal(bundle.answer(ROWS, b"one").labels, bundle.answer(ROWS, b"another").labels)
    with pytest.raises(InputError, match="needs its secret"):
        bundle.answer(ROWS)


@pytest.mark.parametrize("probabilities", [True, False])
def test_a_row_that_overflows_gets_no_label(probabilities):
    bundle = Bundle(Victim(mlp((4, 8, 3)), "float32"), UNDEFENDED, None)
    with pytest.raises(InputError, match="too large"):
        bundle.answer(ROWS * 1e300, probabilities=probabilities)


@pytest.fixture
def folder(tmp_path):
    save_bundle(BUNDLE, tmp_path / "bundle")
    return tmp_path / "bundle"


def test_a_moved_bundle_keeps_its_settings_and_names(folder, tmp_path):
    bundle = load_bundle(shutil.move(folder, tmp_path / "moved")).to("cpu")
    assert replace(bundle, victim=SHAPED, penalty=PENALTY) == BUNDLE
    assert bundle.victim.inputs == SHAPED.inputs
    assert next(bundle.to("meta").penalty.minus.parameters()).is_meta
    assert torch.equal(bundle.answer(ROWS).probabilities, BUNDLE.answer(ROWS).probabilities)


@pytest.mark.parametrize("name", ["manifest.json", "victim.safetensors", "proxy.safetensors"])
@pytest.mark.parametrize("harm", ["damaged", "truncated", "missing", "outside"])
def test_a_harmed_file_is_named(folder, name, harm):
    path = folder / name
    data = path.read_bytes()
    path.unlink()
    if harm == "outside":
        (folder.parent / name).write_bytes(data)
        path.symlink_to(folder.parent / name)
    elif harm != "missing":
        path.write_bytes(data[:-9] if harm == "truncated" else data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    with pytest.raises(InputError, match=f"{name} is .*{harm.replace('truncated', 'damaged')}"):
        load_bundle(folder)


def edit(folder, change, signed=True):
    fields = json.loads((folder / "manifest.json").read_text())
    checksum = fields.pop("checksum")
    change(fields)
    covered = json.dumps({key: fields[key] for key in fields.keys() - {"format_version"}}, sort_keys=True)
    checksum = hashlib.sha256(covered.encode()).hexdigest() if signed else checksum
    (folder / "manifest.json").write_text(json.dumps({**fields, "checksum": checksum}))


def test_the_checksum_covers_the_settings(folder):
    edit(folder, lambda fields: fields["defense"].update(strength=0.0), signed=False)
    with pytest.raises(InputError, match=r"manifest\.json is damaged or was edited"):
        load_bundle(folder)
    edit(folder, lambda fields: None)
    assert load_bundle(folder).defense.strength == 0


def test_a_newer_format_is_refused_as_such(folder):
    edit(folder, lambda fields: fields.update(format_version=4, unheard_of=1), signed=False)
    with pytest.raises(InputError, match=r"manifest\.json has format 4.*Upgrade"):
        load_bundle(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["sha256"].update({"../elsewhere": "0" * 64}),
        lambda fields: fields["sha256"].pop("proxy.safetensors"),
        lambda fields: fields.update(id="../../elsewhere"),
        lambda fields: fields.update(labels_only="no"),
        lambda fields: fields.update(bounds=[2, -2]),
        lambda fields: fields.update(proxy=None),
        lambda fields: fields.update(class_names=["a"]),
        lambda fields: fields["defense"].update(strength=-1),
        lambda fields: fields["defense"].update(unheard_of=1),
        lambda fields: fields["proxy"].update(epsilon=float("inf")),
        lambda fields: fields["victim"].update(classes=2),
        lambda fields: fields["victim"].update(architecture={"name": "Embedding"}),
        lambda fields: fields["victim"].update(architecture={"torchvision": "nets:Net"}),
        lambda fields: fields["victim"].update(
            architecture={"factory": "a:b", "keys": [], "code": {"../a.py": ""}}
        ),
    ],
)
def test_a_wrong_manifest_is_refused_even_with_a_right_checksum(folder, change):
    edit(folder, change)
    with pytest.raises(InputError, match=r"manifest\.json is damaged"):
        load_bundle(folder)


def test_saving_replaces_nothing(folder, tmp_path):
    for taken in (folder, tmp_path, folder / "manifest.json/inside"):
        with pytest.raises(InputError, match="Use another --out"):
            save_bundle(replace(BUNDLE, labels_only=True), taken)
    assert list(tmp_path.iterdir()) == [folder]
    assert not load_bundle(folder).labels_only
