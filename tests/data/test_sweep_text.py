import pytest

from extractlab.errors import InputError
from extractlab.tune.reading import read_spec

CLEAN = """# café
format_version: 1
kind: distillation
name: typed
data: {name: digits}
holdout: 0.15
seeds: [0, 1]
teacher: {architecture: mlp}
proxy: {architecture: mlp}
student: {architecture: mlp}
grids:
  - {defense: ads-c, strength: [0.35, 1, 3], max_queries: [1000]}
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "sweep.yaml").write_text(text, encoding)
    return read_spec(tmp_path / "sweep.yaml")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((CLEAN, encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        (
            CLEAN.replace("format_version", "Format Version").replace("defense: ads-c", "DEFENSE: ADS-C"),
            "utf-8",
        ),
        (CLEAN.replace("0.15", "0,15").replace("distillation", "Distillation"), "utf-8"),
        (CLEAN.replace(", ", ","), "utf-8"),
    ],
)
def test_a_sweep_as_people_type_it_reads_as_the_clean_one(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0.35", "0,35", "line 12 has 0,35"),
        ("[0.35, 1, 3]", "[1,5]", "line 12 has 1,5"),
        ("[0.35, 1, 3]", "1,5", "line 12 has 1,5"),
        ("1000", "1,000", "line 12 has 1,000"),
        ("[0, 1]", "1,2", "line 7 has 1,2"),
        ("seeds", "Seeds: 3\nseeds", "seeds is given twice"),
    ],
)
def test_what_yaml_would_misread_is_refused(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, CLEAN.replace(old, new))
