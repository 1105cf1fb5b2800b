import gzip
import hashlib
import pickle
import struct

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import datasets

from extractlab.data.public import catalog
from extractlab.data.public.catalog import load_named
from extractlab.errors import InputError

RNG = np.random.default_rng(0)
GREY = RNG.integers(256, size=(6, 28, 28), dtype=np.uint8)
COLOUR = RNG.integers(256, size=(6, 3072), dtype=np.uint8)
LABELS = [9, 0, 3, 3, 7, 1]


def write_fashion(folder, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    pack = gzip.compress if suffix else bytes
    for part, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        count = len(LABELS[rows])
        images = struct.pack(">4I", 0x803, count, 28, 28) + GREY[rows].tobytes()
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(images))
        labels = struct.pack(">2I", 0x801, count) + bytes(LABELS[rows])
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(labels))


def write_cifar(root, classes, binary):
    fine = classes == 100
    folders = (
        ("cifar-100-python", "cifar-100-binary") if fine else ("cifar-10-batches-py", "cifar-10-batches-bin")
    )
    (folder := root / folders[binary]).mkdir()
    batches = {f"data_batch_{row + 1}": [row] for row in range(5)} | {"test_batch": [5]}
    names, prefix = [f"class_{label}" for label in range(classes)], "fine_" * fine
    for file, rows in ({"train": [0, 1, 2, 3, 4], "test": [5]} if fine else batches).items():
        if binary:
            records = (bytes([19] * fine + [LABELS[row]]) + COLOUR[row].tobytes() for row in rows)
            (folder / f"{file}.bin").write_bytes(b"".join(records))
        else:
            batch = {"data": COLOUR[rows], prefix + "labels": [LABELS[row] for row in rows]}
            (folder / file).write_bytes(pickle.dumps(batch))
    if binary:
        text = folder / ("fine_label_names.txt" if fine else "batches.meta.txt")
        text.write_text("\n".join(names) + "\n\n")
    else:
        meta = folder / ("meta" if fine else "batches.meta")
        meta.write_bytes(pickle.dumps({prefix + "label_names": names}))
    return folder


def publish(folder, classes, monkeypatch):
    """Make torchvision take the files in `folder` for the published ones."""

    def checksum(name):
        return hashlib.md5((folder / name).read_bytes()).hexdigest()

    reader = getattr(datasets, f"CIFAR{classes}")
    for part in ("train_list", "test_list"):
        monkeypatch.setattr(reader, part, [(name, checksum(name)) for name, _ in getattr(reader, part)])
    monkeypatch.setitem(reader.meta, "md5", checksum(reader.meta["filename"]))


def write_tiny(root):
    """The first class is red, and the second grey."""
    folder = root / "tiny-imagenet-200"
    pictures = {"n01": PIL.Image.new("RGB", (64, 64), (250, 0, 0)), "n02": PIL.Image.new("L", (64, 64), 90)}
    (folder / "val/images").mkdir(parents=True)
    for wnid, picture in pictures.items():
        (images := folder / "train" / wnid / "images").mkdir(parents=True)
        (images.parent / f"{wnid}_boxes.txt").write_text("")
        for number in range(2):
            picture.save(images / f"{wnid}_{number}.JPEG")
    pictures["n02"].save(folder / "val/images/val_0.JPEG")
    pictures["n01"].save(folder / "val/images/val_1.JPEG")
    (folder / "val/val_annotations.txt").write_text(
        "val_0.JPEG\tn02\t0\t3\t9\t9\nval_1.JPEG\tn01\t0\t3\t9\t9\n"
    )
    (folder / "wnids.txt").write_text("n02\nn01\n")
    (folder / "words.txt").write_text("n00\tentity\nn01\tgoldfish, Carassius auratus\nn02\trock\n")


def test_digits_have_one_fixed_division():
    train, test = load_named("digits")
    torch.rand(1)
    assert torch.equal(test.x, load_named("digits")[1].x)
    assert (len(train), len(test), train.inputs.image.size, train.class_names[3]) == (1348, 449, 64, "3")
    assert len(torch.cat([train.x, test.x]).unique(dim=0)) == 1797


@pytest.mark.parametrize(("place", "suffix"), [("FashionMNIST/raw", ""), (".", ".gz"), (".", "")])
def test_fashion_mnist(tmp_path, place, suffix):
    write_fashion(tmp_path / place, suffix)
    train, test = load_named("fashion-mnist", tmp_path)
    assert train.x.dtype == torch.uint8
    assert np.array_equal(train.inputs.image.unflatten(torch.cat([train.x, test.x]))[:, 0], GREY)
    assert (train.y.tolist(), test.y.tolist(), test.class_names[9]) == (LABELS[:4], LABELS[4:], "Ankle boot")


@pytest.mark.skipif(not catalog.DEBIAN_FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, test = load_named("fashion-mnist")
    assert (train.y.bincount().tolist(), test.x.shape) == ([6000] * 10, (10_000, 784))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar(tmp_path, classes, binary, monkeypatch):
    folder = write_cifar(tmp_path, classes, binary)
    if not binary:
        publish(folder, classes, monkeypatch)
    for root in (tmp_path, folder):
        train, test = load_named(f"cifar{classes}", root)
        assert np.array_equal(torch.cat([train.x, test.x]), COLOUR)
        assert (train.y.tolist(), test.y.tolist()) == (LABELS[:5], LABELS[5:])
        assert test.class_names[-1] == f"class_{classes - 1}"


def test_no_cifar_file_is_unpickled_without_its_checksum(tmp_path, monkeypatch):
    folder, marker = write_cifar(tmp_path, 10, binary=False), tmp_path / "ran"
    publish(folder, 10, monkeypatch)
    for path in list(folder.iterdir()):
        whole = path.read_bytes()
        path.write_text(f"cos\nmkdir\n(V{marker}\ntR.")
        with pytest.raises(InputError, match="does not have the published checksum"):
            load_named("cifar10", tmp_path)
        assert not marker.exists()
        path.write_bytes(whole)


def test_tiny_imagenet(tmp_path):
    write_tiny(tmp_path)
    train, test = load_named("tiny-imagenet", tmp_path)
    assert (train.y.tolist(), test.y.tolist()) == ([0, 0, 1, 1], [1, 0])
    assert train.class_names == ("goldfish, Carassius auratus", "rock")
    for data in (train, test):
        colours = data.inputs.image.unflatten(data.x).float().mean(dim=(2, 3))
        assert torch.allclose(colours, torch.tensor([[250.0, 0, 0], [90, 90, 90]])[data.y], atol=2)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("fashion-mnist", write_fashion),
        ("fashion-mnist", lambda root: write_fashion(root, "")),
        ("cifar100", lambda root: write_cifar(root, 100, binary=True)),
        ("tiny-imagenet", write_tiny),
    ],
)
def test_any_damaged_or_missing_file_is_named(tmp_path, name, write):
    write(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and "boxes" not in path.name]
    for path in files:
        whole = path.read_bytes()
        for damaged in (b"", b"\xff" * 40, *([] if path.suffix == ".txt" else [whole[: len(whole) // 2]])):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match=f"{path.name} is damaged"):
                load_named(name, tmp_path)
        path.unlink()
        # Nothing lists Tiny-ImageNet's training images, but every class has equally many.
        with pytest.raises(InputError, match=r"is missing|was not found|other classes have"):
            load_named(name, tmp_path)
        path.write_bytes(whole)


def test_torchvision_downloads_only_when_asked_and_needed(tmp_path, monkeypatch):
    calls = []

    def fetch(root, download):
        calls.append(download)
        write_fashion(root / "FashionMNIST/raw")

    monkeypatch.setattr("torchvision.datasets.FashionMNIST", fetch)
    with pytest.raises(InputError, match="was not found in"):
        load_named("fashion-mnist", tmp_path)
    for _ in range(2):
        assert len(load_named("fashion-mnist", tmp_path, download=True)[0]) == 4
    assert calls == [True]


def test_a_failed_download_and_an_unknown_name_say_what_to_do(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.datasets.utils.download_and_extract_archive", unreachable)
    with pytest.raises(InputError, match=r"no route\. Fetch it"):
        load_named("tiny-imagenet", tmp_path, download=True)
    with pytest.raises(InputError, match="cifar100"):
        load_named("cifar")
