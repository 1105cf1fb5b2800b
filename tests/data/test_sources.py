import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from sklearn.datasets import load_wine
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

from extractlab.data.formats import contents, pictures
from extractlab.data.loading import load_data, read_data
from extractlab.data.matching import match_labels
from extractlab.errors import InputError
from extractlab.rows.descriptions import TableInput
from extractlab.rows.pictures import Image

X, Y = np.arange(24.0).reshape(6, 4), np.array([0, 1, 2, 0, 1, 2])
CIFAR = Path(__file__).parents[3] / "shared/data/cifar10-sample.npz"


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(path, **options)


@pytest.mark.parametrize(
    ("shape", "image"),
    [((5, 6), Image(1, 5, 6)), ((5, 6, 3), Image(3, 5, 6, "HWC")), ((3, 5, 6), Image(3, 5, 6))],
)
def test_pictures_keep_their_bytes_and_their_order(tmp_path, shape, image):
    x = noise(6, *shape)
    np.savez(tmp_path / "d.npz", X_train=x[:4], Y_train=Y[:4], testX=x[4:], test_labels=Y[4:], other=Y)
    data = load_data(tmp_path / "d.npz")
    assert (data.rows.inputs.image, data.rows.inputs.shape, data.rows.x.dtype) == (image, shape, torch.uint8)
    assert data.rows.x.numpy().tobytes() + data.test.x.numpy().tobytes() == x.tobytes()
    assert (data.test.y.tolist(), data.notes) == ([1, 2], ("Not read: other.",))


@pytest.mark.skipif(not CIFAR.exists(), reason="needs a sample of CIFAR-10")
def test_a_real_sample():
    data = load_data(CIFAR)
    assert (len(data.rows), len(data.test), data.test.inputs.image) == (2000, 1000, Image(3, 32, 32, "HWC"))


@pytest.mark.parametrize(
    ("arrays", "names"),
    [
        ({"y": np.eye(3)[Y]}, None),
        ({"y": Y * 5 - 1}, ("-1", "4", "9")),
        ({"y": np.array([b"a", b"b", b"c"])[Y]}, ("a", "b", "c")),
        ({"y": Y, "class_names": ["c", "b", "a"]}, ("c", "b", "a")),
        ({"y": Y + 1, "class_names": ["c", "b", "a"]}, ("c", "b", "a")),
        ({"y": np.array(["c", "b", "a"])[Y], "classes": ["c", "b", "a"]}, ("c", "b", "a")),
    ],
)
def test_labels_of_any_kind_are_numbered(arrays, names):
    rows = load_data({"x": X, **arrays}).rows
    assert (rows.y.tolist(), rows.class_names) == (Y.tolist(), names)


def test_a_test_part_that_lacks_a_class_is_numbered_with_the_training_part():
    data = load_data({"x_train": X[:3], "y_train": list("abc"), "x_test": X[:2], "y_test": list("cb")})
    assert data.test.y.tolist() == [2, 1]


def test_objects_in_python():
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    tensors = TensorDataset(x.bfloat16(), y)
    frame = pd.DataFrame(X, columns=["id", "y", "label", "d"]).astype({"id": int})
    for source in (
        (x, y),
        (X.tolist(), list(Y)),
        (frame, pd.Series(Y)),
        tensors,
        DataLoader(tensors, 4, True),
    ):
        rows = load_data(source).rows
        assert (rows.x.dtype, rows.x.tolist(), rows.y.tolist()) == (torch.float64, X.tolist(), Y.tolist())
    for source in (Subset(tensors, [1, 5]), DataLoader(tensors, sampler=SubsetRandomSampler([5, 1]))):
        assert load_data(source).rows.x.tolist() == X[[1, 5]].tolist()
    assert load_data(((X, Y), (X[:2], Y[:2]))).test.x.tolist() == X[:2].tolist()
    assert load_data(load_wine()).rows.class_names == ("class_0", "class_1", "class_2")


def test_a_folder_reads_as_torchvision_reads_it(tmp_path):
    for part in ("train", "Val"):
        for seed, name in enumerate(("2", "10", "train")):
            save(tmp_path / part / name / "a.PNG", noise(4, 6, 3, seed=seed))
            save(tmp_path / part / name / "b.jpg", noise(4, 6, seed=seed))
            (tmp_path / part / name / ".DS_Store").write_text("x")
            (tmp_path / part / name / "notes.txt").write_text("x")
    data, theirs = load_data(tmp_path), ImageFolder(tmp_path / "Val", PILToTensor())
    assert data.test.class_names == tuple(theirs.classes) == ("10", "2", "train")
    for rows in (data.test, load_data(theirs).rows, load_data(tmp_path / "Val").rows):
        assert torch.equal(rows.inputs.image.unflatten(rows.x), torch.stack([x for x, _ in theirs]))
        assert (rows.y.tolist(), rows.class_names) == (theirs.targets, data.test.class_names)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_a_picture_is_turned_upright(tmp_path, suffix):
    upright, exif = noise(4, 6), PIL.Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "a" / "1.png", upright)
    save(tmp_path / "b" / f"1.{suffix}", np.rot90(upright), exif=exif)
    rows = load_data(tmp_path).rows
    assert (rows.inputs.shape, rows.x.tolist()) == ((1, 4, 6), [upright.ravel().tolist()] * 2)


def test_bad_pictures_are_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no rows"):
        load_data(tmp_path)
    save(tmp_path / "a" / "1.png", noise(4, 6))
    save(tmp_path / "b" / "2.png", noise(5, 6))
    with pytest.raises(InputError, match=r"1 of 6×4 such as a.1\.png, 1 of 6×5 such as b.2\.png"):
        load_data(tmp_path)
    (tmp_path / "b" / "2.png").write_text("x")
    with pytest.raises(InputError, match=r"2\.png is damaged"):
        load_data(tmp_path)
    monkeypatch.setattr(pictures, "MAX_PIXELS", 23)
    with pytest.raises(InputError, match="more than 23 pixels"):
        load_data(tmp_path)


def test_sizes_are_checked_before_anything_is_read(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (2**31, 4)}
    )
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with (tmp_path / "d.csv").open("wb") as sparse:
        sparse.truncate(contents.MAX_TEXT_BYTES + 1)
    for name, cause in (("d.npz", "64.0 GiB, and the limit is 8"), ("d.csv", "the limit is 2 GiB")):
        with pytest.raises(InputError, match=cause):
            load_data(tmp_path / name, labelled=False)


@pytest.mark.parametrize("name", ["d.npz", "d.parquet"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    np.savez(tmp_path / "d.npz", x=X, y=Y)
    pd.DataFrame({"a": Y, "y": Y}).to_parquet(tmp_path / "d.parquet")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged"):
        load_data(tmp_path / name)


def test_a_public_set_is_found_by_its_name_or_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"not found in data.MNIST.raw.*download=True"):
        load_data("MNIST")
    (raw := Path("data/MNIST/raw")).mkdir(parents=True)
    x = noise(2, 28, 28)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            np.array([2051, *x.shape], ">u4").tobytes() + x.tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(np.array([2049, 2], ">u4").tobytes() + bytes([7, 3]))
    for source in ("MNIST", "data", "data/MNIST", raw):
        test = load_data(source).test
        assert (test.name, test.inputs.shape, test.y.tolist()) == ("MNIST", (1, 28, 28), [7, 3])
        assert test.x.numpy().tobytes() == x.tobytes()


def matched(labels, classes, names=None):
    return match_labels(load_data((np.zeros((len(labels), 1)), labels)), classes, names)


@pytest.mark.parametrize(
    ("labels", "classes", "model", "y", "names"),
    [
        ([2, 0, 1], 3, None, [2, 0, 1], None),
        ([0, 9], 10, None, [0, 9], None),
        ([3, 1, 2], 3, None, [2, 0, 1], ("1", "2", "3")),
        ([3, 1], 3, None, [2, 0], ("1", "2", "3")),
        ([3, 1, 2], 3, ("0", "1", "2"), [2, 0, 1], ("1", "2", "3")),
        ([8, 3], 3, ("3.0", "5.0", "8.0"), [2, 0], ("3.0", "5.0", "8.0")),
        ([1, 0], 2, ("False", "True"), [1, 0], ("False", "True")),
        (["c", "A", "a"], 3, ("c", "b", "a"), [0, 2, 2], ("c", "b", "a")),
        (["a", "A"], 2, ("a", "A"), [0, 1], ("a", "A")),
        (["b", "a"], 2, ("0", "1"), [1, 0], ("a", "b")),
        ([1, 0], 2, ("no", "yes"), [1, 0], ("no", "yes")),
    ],
)
def test_labels_become_the_models_outputs(labels, classes, model, y, names):
    data = matched(labels, classes, model)
    assert (data.rows.y.tolist(), data.rows.class_names) == (y, names)


@pytest.mark.parametrize(
    ("labels", "classes", "model", "cause"),
    [
        (["a", "a"], 2, None, "label a, so there is only one class"),
        ([0, 1, 2, 3], 3, None, r"4 classes \(0, 1, 2, 3\), but the model has 3"),
        ([0, 1, 2], 10, None, "3 classes .* but the model has 10"),
        (["a", "b"], 3, None, "2 classes .* but the model has 3"),
        (["a", "z"], 2, ("a", "b"), "labels z, which are not among"),
        ([0, 1, 2], 3, ("1", "2", "3"), "labels 0, which are not among"),
    ],
)
def test_labels_that_do_not_fit_are_refused(labels, classes, model, cause):
    with pytest.raises(InputError, match=cause):
        matched(labels, classes, model)


def test_columns_are_put_in_the_models_order():
    data = read_data((pd.DataFrame(X, columns=["a", "Sepal Length", "c", "d"]), Y))
    assert data.fit(TableInput(names=("d", "sepal_length", "a"))).rows.x.tolist() == X[:, [3, 1, 0]].tolist()
    with pytest.raises(InputError, match="trained on: e, f"):
        data.fit(TableInput(names=("a", "e", "f")))
