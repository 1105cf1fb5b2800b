"""Public data sets by name, from a local folder or through torchvision's download."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import torch

from extractlab.data.dataset import Dataset
from extractlab.data.names import folded
from extractlab.data.public.cifar import CIFAR10, CIFAR100
from extractlab.data.public.mnist import DIGIT_NAMES, FASHION_NAMES, KANA_NAMES, read_mnist
from extractlab.data.public.tiny_imagenet import read_tiny_imagenet
from extractlab.errors import InputError
from extractlab.rows.pictures import Image, Pictures
from extractlab.seeds import generator

DEFAULT_ROOT = Path("data")
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
DIGITS_TEST_SHARE = 0.25
TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
TINY_IMAGENET_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"


@dataclass(frozen=True)
class _CatalogEntry:
    """How to recognise, read and download one public data set."""

    read: Callable[[Path], tuple[Dataset, Dataset]]
    patterns: tuple[str, ...]  # patterns, one of which matches in a folder that holds the data
    folders: tuple[str, ...]  # where the data lie below a root; the first is where a download puts them
    torchvision: str | None  # its class there

    def lies_in(self, folder: Path) -> bool:
        return any(path.is_file() for pattern in self.patterns for path in folder.glob(pattern))


def _mnist(name: str, classes: tuple[str, ...]) -> _CatalogEntry:
    loader = name.replace("-", "")
    folders = (f"{loader}/raw", name.lower())
    return _CatalogEntry(partial(read_mnist, name, classes), ("*-ubyte", "*-ubyte.gz"), folders, loader)


_CATALOG = {
    "mnist": _mnist("MNIST", DIGIT_NAMES),
    "fashion-mnist": _mnist("Fashion-MNIST", FASHION_NAMES),
    "kmnist": _mnist("KMNIST", KANA_NAMES),
    "cifar10": _CatalogEntry(
        CIFAR10.read, ("data_batch_*",), ("cifar-10-batches-py", "cifar-10-batches-bin"), "CIFAR10"
    ),
    "cifar100": _CatalogEntry(
        CIFAR100.read, ("meta", "train.bin"), ("cifar-100-python", "cifar-100-binary"), "CIFAR100"
    ),
    "tiny-imagenet": _CatalogEntry(read_tiny_imagenet, ("wnids.txt",), ("tiny-imagenet-200",), None),
}
DATASETS = ("digits", *_CATALOG)


def load_named(name: str, root: Path | None = None, download: bool = False) -> tuple[Dataset, Dataset]:
    """Return a public data set's training and test rows.

    Digits are float64 in [0, 1]. The others are uint8, channel by channel. `root` is the data set's own
    folder or the one above it, ./data by default. Nothing is fetched unless `download` is set and the data
    are missing.
    """
    if name == "digits":
        return _digits()
    if name not in _CATALOG:
        raise InputError(f"There is no data set named {name!r}. Use one of {', '.join(DATASETS)}.")
    entry, base = _CATALOG[name], (root or DEFAULT_ROOT).expanduser()
    folders = [*(base / folder for folder in entry.folders), base]
    if name == "fashion-mnist" and root is None:
        folders.append(DEBIAN_FASHION_MNIST)
    for folder in folders:
        if entry.lies_in(folder):
            return entry.read(folder)
    if not download:
        fetch = f"torchvision.datasets.{entry.torchvision}({str(base)!r}, download=True)"
        raise InputError(
            f"{name} was not found in {', '.join(map(str, folders))}. Name the folder that holds it, "
            "allow the download in a sweep, "
            f"or fetch it: {fetch if entry.torchvision else TINY_IMAGENET_URL}"
        )
    _download(name, base)
    return entry.read(folders[0])


def load_digits() -> Dataset:
    """Return scikit-learn's 1,797 handwritten 8×8 digits, with pixels scaled to [0, 1]."""
    from sklearn import datasets  # slow to import, and needed for nothing else

    x, y = datasets.load_digits(return_X_y=True)
    return Dataset(torch.from_numpy(x / 16), torch.from_numpy(y).long(), "scikit-learn's digits")


def known_name(text: str) -> str | None:
    """Return the data set that is meant by a spelling such as torchvision's FashionMNIST, or CIFAR-10."""
    return next((name for name in DATASETS if _letters(name) == _letters(text)), None)


def named_in(folder: Path) -> tuple[str, Path] | None:
    """Return the data set whose files lie in `folder` or just below, and where, if there is exactly one."""
    found = {
        name: place
        for name, entry in _CATALOG.items()
        for place in (folder / "raw", folder, *(folder / below for below in entry.folders))
        if entry.lies_in(place)
    }
    if len(found) > 1:
        # The files of MNIST and its kin are alike, so only the folder's name tells them apart.
        found = {name: at for name, at in found.items() if name in map(known_name, at.resolve().parts[-2:])}
    return found.popitem() if len(found) == 1 else None


def _letters(text: str) -> str:
    return folded(text).replace(" ", "")


def _digits() -> tuple[Dataset, Dataset]:
    """Divide the digits into training and test rows, in one way for every run and seed."""
    data = replace(load_digits(), inputs=Pictures(Image(1, 8, 8)), class_names=DIGIT_NAMES)
    order = torch.randperm(len(data), generator=generator(0, "digits"))
    test_rows = round(DIGITS_TEST_SHARE * len(data))
    return data.take(order[test_rows:]), data.take(order[:test_rows])


def _download(name: str, root: Path) -> None:
    from torchvision import datasets  # slow to import

    try:
        if (loader := _CATALOG[name].torchvision) is None:
            datasets.utils.download_and_extract_archive(TINY_IMAGENET_URL, root, md5=TINY_IMAGENET_MD5)
        else:
            # torchvision checks the archive's checksum, and each file's, before it reads any.
            getattr(datasets, loader)(root, download=True)
    except (OSError, RuntimeError, BadZipFile) as error:
        raise InputError(
            f"{name} could not be downloaded to {root}: {' '.join(str(error).split())}. "
            "Fetch it on another machine, and name the folder that holds it."
        ) from error
