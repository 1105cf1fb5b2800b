import pytest

from extractlab.errors import InputError
from extractlab.storage import read_record, write_atomic, write_record


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "new" / "file"
    write_atomic(path, b"old")
    with pytest.raises(TypeError):
        write_atomic(path, "not bytes")
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_an_older_format_is_read_and_a_newer_one_refused(tmp_path):
    write_record(tmp_path / "r.json", 2, {"a": 1})
    assert read_record(tmp_path / "r.json", 3, dict) == {"a": 1}
    with pytest.raises(InputError, match="has format 2"):
        read_record(tmp_path / "r.json", 1, dict)


@pytest.mark.parametrize("content", [b"", b"[]", b"3", b"{}", b"\xff", b'{"format_version": 1}'])
def test_a_damaged_record_is_named(tmp_path, content):
    (tmp_path / "r.json").write_bytes(content)
    with pytest.raises(InputError, match=r"r\.json is damaged"):
        read_record(tmp_path / "r.json", 1, lambda fields: fields["a"])
