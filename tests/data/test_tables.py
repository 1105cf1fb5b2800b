import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extractlab.data.loading import load_data
from extractlab.data.tables.refusals import require_numbers
from extractlab.errors import InputError

CLEAN = "mass,pH,proline,kind\n0.1,3.25,1065,Rosé\n-2e-05,0.30000000000000004,520,red\n7,1.5,1480,Rosé\n"
X = [[0.1, 3.25, 1065], [-2e-05, 0.1 + 0.2, 520], [7, 1.5, 1480]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(change, text=CLEAN):
    return "".join(change(k, line) + "\n" for k, line in enumerate(text.splitlines()))


def load(tmp_path, text, target="kind", **options):
    (tmp_path / "d.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_data(tmp_path / "d.csv", target, **options)


SAVED = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1065", "1.065"),
    "thousands spaces": GERMAN.replace("1065", "1\xa0065,0"),
    "quoted decimal commas": each_line(lambda _, line: '"' + line.replace(";", '","') + '"', GERMAN),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "  "),
    "spaces after commas": "Wine of 2024 and 2025\n" + CLEAN.replace(",", ", "),
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "separate accent": CLEAN.replace("é", "e\u0301", 1),
    "title": "Wine, by kind;;;\nRows;3\n;;;\n" + GERMAN,
    "groups above names": "Chemistry,,,Kind\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "target's spelling": CLEAN.replace("kind", " KIND "),
    "pandas index": each_line(lambda k, line: f"{k or ''},{line}"),
    "named index": each_line(lambda k, line: f"{k or 'ID'},{line}"),
    "R row names": each_line(lambda k, line: f'"{k}",{line}' if k else line),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator on rows": each_line(lambda k, line: line + "," * bool(k)),
    "sep line": "sep=;\n" + GERMAN,
    "savetxt header": "# " + CLEAN,
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, form):
    rows = load(tmp_path, SAVED[form]).rows
    assert (rows.x.tolist(), rows.y.tolist()) == (X, [0, 1, 0])
    assert (rows.inputs.names, rows.class_names) == (("mass", "pH", "proline"), ("Rosé", "red"))


@pytest.mark.parametrize(("name", "cell", "value"), [("Δt", "1.3", 1.3), ("b", "−1.3", -1.3)])
def test_one_sign_outside_ascii_among_many_numbers_is_read_as_utf8(tmp_path, name, cell, value):
    rows = "".join(f"{k % 7}.5,{k % 3}.3,{k % 2}\n" for k in range(20))
    data = load(tmp_path, f"a,{name},kind\n0.5,{cell},0\n{rows}")
    assert (data.rows.inputs.names, data.rows.x[0].tolist(), data.notes) == (("a", name), [0.5, value], ())


@settings(max_examples=25)
@given(
    values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8),
    marks=st.sampled_from([",.", ";,", ";.", "\t,"]),
)
def test_every_float_comes_back_bit_for_bit(tmp_path_factory, values, marks):
    frame = pd.DataFrame({"a": values, "b": 0.5, "kind": 1})
    text = frame.to_csv(sep=marks[0], decimal=marks[1])
    x = load(tmp_path_factory.mktemp("csv"), text).rows.x
    assert x.numpy().tobytes() == np.ascontiguousarray(frame[["a", "b"]]).tobytes()


def test_all_problems_are_named_by_line_and_column_in_one_message(tmp_path):
    text = 'Title\n\na,b,kind\n1.5,0.5,"two\nlines"\ninf,,x\n1,2\n1,"2,5",\n2,NA,x\n'
    with pytest.raises(InputError) as caught:
        load(tmp_path, text)
    for problem in (
        "column a is infinite at line 6",
        "2 fields instead of 3 at line 7",
        "column b has another decimal mark at line 8",
        "column kind has a missing value at line 8",
    ):
        assert problem in str(caught.value)


def test_gaps_and_text_are_kept_with_their_lines_for_a_model_that_refuses_them(tmp_path):
    data = load(tmp_path, 'Title\n\na,b,kind\n1.5,,"two\nlines"\nabout 3,2,x\n2024_01,NA,x\n')
    assert [(each.categories, each.gaps) for each in data.rows.inputs.columns] == [
        (("1.5", "2024_01", "about 3"), False),
        ((), True),
    ]
    with pytest.raises(InputError) as caught:
        require_numbers(data, "Mend them.")
    assert "column b has a missing value at line 4, line 7\n" in str(caught.value)
    assert "a has text instead of a number at line 6 ('about 3'), line 7 ('2024_01')" in str(caught.value)


@pytest.mark.parametrize("header", ["job,city,age,kind\n", ""])
def test_a_table_of_mostly_text_keeps_its_first_row(tmp_path, header):
    rows = load(
        tmp_path, header + "cook,New York,31,a\nvet,Rome,45,b\nvet,Oslo,28,a\n", "kind" if header else "4"
    ).rows
    assert rows.x.tolist() == [[0, 0, 31], [1, 2, 45], [1, 1, 28]]


@pytest.mark.parametrize(
    ("text", "target", "cause"),
    [
        (CLEAN, None, "--target. It has: mass, pH, proline, kind"),
        (CLEAN, "kinds", "no column kinds. The nearest is kind"),
        (CLEAN, "pH", "fraction for a label at line 2"),
        ("a,b,flag\n1,2,Y\n3,4,N\n", None, "It has: a, b, flag"),
        ("x,y,kind\n1,2,a\n3,4,b\n", None, "It has: x, y, kind"),
        ("a,label,class\n1,2,3\n", None, "any of label, class"),
        ("a,a,kind\n1,2,3\n", "kind", "more than one column named a"),
        ("a;b;kind\n2;1,234;0\n", "kind", "line 2 has 1,234"),
        ("a;b;kind\n2;1.234;0\n", "kind", "line 2 has 1.234"),
        ("a,b,kind\n1,5,2,5,0\n3,5,4,5,1\n", "kind", "5 fields instead of 3 at line 2"),
        (CLEAN.replace("kind\n", "kind\nkg,-,mg,\n"), "kind", "no number at all at line 2"),
        ('a,b,kind\n1,2,u\n3,4,"v\n5,6,w\n', "kind", "line 3 has a field that does not end"),
        ("a,kind\n1,0\n2,#REF!\n", "kind", "kind has a missing value at line 3"),
        ("a,b,kind\n", "kind", "no rows"),
        ("", "kind", "no rows"),
        (CLEAN.encode("utf-16-le"), "kind", "Save it as UTF-8"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(tmp_path, text, target, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        load(tmp_path, text, target)


@pytest.mark.parametrize(
    ("text", "target", "names"),
    [
        ("1.5,2,0\n3,4,1\n", "3", None),
        ("1.5,2,no\n3,4,yes\n", "3", None),
        ("0,1,Label\n1.5,2,0\n3,4,1\n", None, None),
        ("400,410.5,y\n1.5,2,-1\n3,4,1\n", None, ("400", "410.5")),
        ("NO,b,class\n1.5,2,False\n3,4,TRUE\n", None, ("NO", "b")),
    ],
)
def test_no_row_or_column_is_taken_for_a_header_or_an_index(tmp_path, text, target, names):
    data = load(tmp_path, text, target)
    assert (data.rows.x.tolist(), data.rows.y.tolist()) == ([[1.5, 2], [3, 4]], [0, 1])
    assert data.rows.inputs.names == names
    assert data.notes


def test_without_labels_the_target_is_left_out_and_not_read(tmp_path):
    rows = load(tmp_path, CLEAN.replace("red", ""), labelled=False).rows
    assert (rows.x.tolist(), rows.y.tolist()) == (X, [0, 0, 0])


def test_parquet_and_a_frame_read_as_the_csv_does(tmp_path):
    frame = pd.DataFrame(X, columns=["mass", "pH", "proline"], index=[7, 3, 5]).astype({"proline": "Int64"})
    frame["kind"] = pd.Categorical(["=1+1", "<script>", "=1+1"])
    frame.to_parquet(tmp_path / "d.parquet")
    for source in (frame, frame.reset_index(), tmp_path / "d.parquet"):
        rows = load_data(source, "Kind").rows
        assert (rows.x.tolist(), rows.y.tolist(), rows.class_names) == (X, [1, 0, 1], ("<script>", "=1+1"))


def test_a_frames_problems_are_named_by_row_and_column():
    frame = pd.DataFrame({"a": [1, None], "b": ["2", "two"], "y": [None, "u"]})
    with pytest.raises(InputError, match="y has a missing value at row 0"):
        load_data(frame)
    with pytest.raises(InputError, match=r"(?s)a has a missing value at row 1.*b has text.*row 1"):
        require_numbers(load_data(frame, labelled=False), "Mend them.")


def test_class_numbers_keep_their_order_however_they_are_spelt(tmp_path):
    german = load(tmp_path, "a;b;kind\n" + "".join(f"1,5;{k},25;{k}.0\n" for k in range(12)))
    frame = load_data(pd.DataFrame({"a": np.arange(12.0), "kind": list(map(str, range(12)))}), "kind")
    assert german.rows.y.tolist() == frame.rows.y.tolist() == list(range(12))


@pytest.mark.parametrize(
    ("data", "target", "cause"),
    [
        (pd.DataFrame({"a": [0.5, 1], "month": ["2024_01"] * 2, "kind": [0, 1]}), "kind", "2024_01"),
        ((np.ma.masked_values([[1.0], [-999]], -999), [0, 1]), None, "masked"),
    ],
)
def test_what_only_looks_like_a_number_is_refused(data, target, cause):
    with pytest.raises(InputError, match=cause):
        require_numbers(load_data(data, target), "Mend them.")


def cells(data):
    return {each.name: each.cells(x) for each, x in zip(data.rows.inputs.columns, data.rows.x.T, strict=True)}


def test_without_a_model_a_cell_keeps_its_spelling(tmp_path):
    text = (
        "zip,region,id,n,kind\n01234,NA,1234567890123456789,NA,a\n90210,EU,1234567890123456788,2,b\n7,,,3,a\n"
    )
    assert cells(load(tmp_path, text)) == {
        "zip": ["01234", "90210", "7"],
        "region": ["NA", "EU", None],
        "id": [1234567890123456789, 1234567890123456788, None],
        "n": [None, 2, 3],
    }


@pytest.mark.parametrize("separator", [",", "\t"])
def test_one_columns_comma_is_no_decimal_mark_for_another(tmp_path, separator):
    frame = pd.DataFrame({"sizes": ["1,2", "3,4", "5"], "price": ["1.100", "2.250", "3"], "kind": [0, 1, 0]})
    found = cells(load(tmp_path, frame.to_csv(sep=separator, index=False)))
    assert found == {"sizes": ["1,2", "3,4", "5"], "price": [1.1, 2.25, 3]}


def test_between_semicolons_one_such_column_leaves_the_other_in_doubt(tmp_path):
    with pytest.raises(InputError, match=r"line 2 has 1\.100, and nothing in the file shows"):
        load(tmp_path, "sizes;price;kind\n1,2;1.100;0\n3,4;2.250;1\n")


def test_a_workbook_names_its_rows_and_a_far_cell_is_refused_quickly(tmp_path):
    frame = pd.DataFrame({"a": [1.5, "n/a", 3], "b": ["01", "02", None], "kind": ["u", "v", None]})
    frame[:2].to_excel(path := tmp_path / "d.xlsx", index=False)
    assert cells(load_data(path, "kind")) == {"a": [1.5, None], "b": ["01", "02"]}
    frame.to_excel(path, index=False)
    with pytest.raises(InputError, match="kind has a missing value at row 4"):
        load_data(path, "kind")
    with pd.ExcelWriter(path) as book:
        frame.to_excel(book)
        book.sheets["Sheet1"]["XFD1048576"] = 1
    with pytest.raises(InputError, match="reach XFD1048576"):
        load_data(path, "kind")
    path.write_text(CLEAN)
    with pytest.raises(InputError, match="not a workbook"):
        load_data(path, "kind")
