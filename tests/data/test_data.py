import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from extractlab.data.dataset import Dataset, check_labels
from extractlab.data.splits import MAX_POOL_ROWS, MIN_ROWS, split, split_inputs
from extractlab.errors import InputError
from extractlab.workflows.sweep.data import read_file

X, Y = np.arange(24).reshape(6, 4), np.array([0, 1, 2, 0, 1, 2])


def load_dataset(path):
    return read_file(path, None).fit().rows


def numbered(rows):
    return Dataset(torch.arange(rows, dtype=torch.float64)[:, None], torch.arange(rows), "rows")


def test_images_and_a_column_of_float_labels_load_like_a_table(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.asfortranarray(X.reshape(6, 2, 2), np.uint8), y=Y[:, None] * 1.0)
    data = load_dataset(tmp_path / "d.npz")
    assert (data.x.dtype, data.y.dtype) == (torch.float64, torch.int64)
    assert (data.x.tolist(), data.y.tolist()) == (X.tolist(), Y.tolist())


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": X, "y": Y}, "no array named x, only: a, y"),
        ({"x": X, "X": X, "y": Y}, "both x and X"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "no array named y_test"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :3], "y_test": Y}, "Store both in the same way"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y}, "a sweep divides one set"),
        ({"x": X, "y": Y, "class_names": ["a", "b"]}, "names 2 classes"),
        ({"x": X}, "no array named y"),
        ({"x": X, "y": Y[:5]}, "6 rows but y has shape"),
        ({"x": X, "y": np.eye(3)[Y] / 2}, "not one-hot"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": np.where(X == 9, np.inf, X), "y": Y}, "infinity, first at row 2, column 1"),
        ({"x": X, "y": Y / 2}, r"y\[1\] is 0.5"),
        ({"x": X, "y": np.where(Y == 2, np.nan, Y)}, r"y\[2\] is missing"),
        ({"x": X.astype(str), "y": Y}, "Convert them"),
        ({"x": X.astype(object), "y": Y}, "does not unpickle"),
    ],
)
def test_bad_data_is_refused_with_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        load_dataset(tmp_path / "d.npz")


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "d.npz").write_text("1,2\n")
    with pytest.raises(InputError, match=r"not an \.npz"):
        load_dataset(tmp_path / "d.npz")


@pytest.mark.parametrize(
    ("labels", "cause"), [([0, 3], "label 3, but the model has 3"), ([1, 1], "Every row")]
)
def test_labels_must_fit_the_model(labels, cause):
    with pytest.raises(InputError, match=cause):
        check_labels(Dataset(torch.zeros(2, 1), torch.tensor(labels), "rows"), classes=3)


@given(rows=st.integers(MIN_ROWS, 60_000), seed=st.integers(0, 2**32 - 1))
def test_evaluation_is_disjoint_and_the_pool_divides_into_proxy_and_holdout(rows, seed):
    splits = split(numbered(rows), seed)
    evaluation, pool, proxy, holdout = (
        set(part.y.tolist()) for part in (splits.evaluation, splits.pool, splits.proxy, splits.holdout)
    )
    assert evaluation and proxy and holdout
    assert not evaluation & pool
    assert not proxy & holdout
    assert proxy | holdout == pool
    assert len(pool) == min(rows - len(evaluation), MAX_POOL_ROWS)


def test_too_few_rows_are_refused():
    with pytest.raises(InputError, match="at least"):
        split(numbered(MIN_ROWS - 1), 0)


def test_the_first_rows_that_score_a_copy_are_a_fair_sample_of_a_sorted_test_part():
    rows = Dataset(torch.arange(1000.0)[:, None], torch.arange(1000) // 100, "sorted")
    held_out, _ = split_inputs(rows, 0, rows)
    assert len((held_out[:100] // 100).unique()) == 10


def test_an_extraction_is_shown_no_copy_of_a_row_that_scores_it():
    held_out, pool = split_inputs(Dataset(torch.arange(400.0)[:, None] // 2, torch.zeros(400), "twice"), 0)
    assert len(pool) > 150
    assert not torch.isin(pool, held_out).any()
