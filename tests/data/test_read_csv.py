"""Delimited text, as people save it."""

import csv
import gzip
import io

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from potluck.core.errors import InputError
from potluck.data.readers import ReadSettings, limits, read_columns, read_rows

CLEAN = "name,age,weight\nZoë,63,71.5\nAnn,,1280.25\nBo,41,-5\n"
VALUES = {"name": ["Zoë", "Ann", "Bo"], "age": [63, None, 41], "weight": [71.5, 1280.25, -5.0]}
BODY = CLEAN.partition("\n")[2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="site.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = read_rows(name, tmp_path, ReadSettings(**options))
        assert read_columns(name, tmp_path, ReadSettings(**options)) == rows.table.column_names
        return rows

    return read


@pytest.fixture
def column(read):
    def column(*cells, delimiter="\t", **options):
        lines = [f"row{delimiter}x", *(f"{at}{delimiter}{cell}" for at, cell in enumerate(cells))]
        return read("\n".join(lines), **options).table["x"].to_pylist()

    return column


@pytest.mark.parametrize(
    ("above", "options"), [("", {}), ("Study 7\n,,\n" * 4, {}), ("a,b,c\n" * 9, {"header_row": 10})]
)
def test_rows_too_wide_for_the_header_sample_are_all_read(read, monkeypatch, above, options):
    monkeypatch.setattr("potluck.data.readers.csv._HEADER_SAMPLE_CELLS", 12)
    rows = read(above + CLEAN + BODY * 9, **options)
    assert rows.table.to_pydict() == {name: cells * 10 for name, cells in VALUES.items()}


SAME_TABLE = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", ", "),
    "padded and quoted": CLEAN.replace(",", ", ").replace("1280.25", '"1,280.25"'),
    "spaces": "name  age weight\n Zoë 63  71.5 \n Ann ? 1280.25\n Bo 41 -5\n",
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1280", "1.280"),
    "thousands spaces": GERMAN.replace("1280", "1\N{NO-BREAK SPACE}280"),
    "thousands commas": CLEAN.replace("1280.25", '"1,280.25"'),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "exponent": CLEAN.replace("71.5", "7.15E+1"),
    "whole with point": CLEAN.replace("63", "63.0"),
    "question mark": CLEAN.replace(",,", ",?,"),
    "NA": CLEAN.replace(",,", ", NA ,"),
    "spreadsheet error": CLEAN.replace(",,", ",#DIV/0!,"),
    "stray spaces": CLEAN.replace("age", " age ").replace("63", " 63 "),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "sep line": "sep=;\r\n" + GERMAN,
    "title": "Patients\n" + CLEAN,
    "title with comma": "Patients, 2024\n\n" + CLEAN,
    "padded title": "Patients;;\n;;\n" + GERMAN,
    "title of two lines": '"Patients\nof 2024"\n' + CLEAN,
    "export details": "Exported:,2024-01-05\nBy:,Ann\n" + CLEAN,
    "empty rows": CLEAN.replace("\nAnn", "\n\n,,\n  \nAnn") + ",,\n\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "empty column after rows": "name,age,weight\n" + BODY.replace("\n", ",\n"),
    "empty column after header": "name,age,weight,\n" + BODY,
    "empty first column": "," + CLEAN.replace("\n", "\n,"),
}


@pytest.mark.parametrize("content", SAME_TABLE.values(), ids=SAME_TABLE)
def test_the_same_table_however_it_is_saved(read, content):
    table = read(content).table
    assert table.to_pydict() == VALUES
    assert table.schema.types == [pa.string(), pa.int64(), pa.float64()]


@pytest.mark.parametrize("gap", ["", "  ", ","])
def test_row_numbers_are_those_of_a_spreadsheet(read, gap):
    rows = read(f'Title\n\nnote,n\n"two\nlines",1\n{gap}\nb,2\n')
    assert rows.table.to_pydict() == {"note": ["two\nlines", "b"], "n": [1, 2]}
    assert rows.numbers.tolist() == [4, 6]
    assert rows.origin == "site.csv"


@pytest.mark.parametrize(
    "cells",
    [
        ["01234", "90210", "10001"],
        ["NA", "DE", "?"],
        ["1234567890123456789", "1234567890123456788", "7"],
        ["+4915112345678", "+4915112345679"],
        [" Yes", "no "],
        ["31.01.2024", "01.02.2024"],
        ["0", "1", "2", "3+", "3+"],
    ],
)
def test_text_stays_as_written(column, cells):
    assert column(*cells) == cells


def test_booleans_and_columns_with_no_values(read):
    table = read("n,smoker,ca,note\n1,TRUE,?,\n2,false,?, \n3,,,x\n").table
    assert table["smoker"].to_pylist() == [True, False, None]
    assert table["ca"].type == pa.null()
    assert table["note"].to_pylist() == [None, None, "x"]


def test_text_and_missing_settings(column):
    assert column("1.5", "\N{EN DASH}", "2", "\N{EM DASH}") == [1.5, None, 2, None]
    assert column("1.10", "2", "NA", verbatim=" X") == ["1.10", "2", "NA"]
    assert column("5", "-999.0", "Unknown", "7", missing=[-999, "unknown"]) == [5, None, None, 7]
    assert column("red", "?", missing="?") == ["red", None]


def test_the_decimal_mark_comes_from_the_column_the_file_or_the_setting(read, column):
    assert column("1,234", "0,5") == [1.234, 0.5]
    assert column("1,234", "1,234,567") == [1234, 1234567]
    assert column("1.234", "2", delimiter=",") == [1.234, 2]
    assert column("1.234", "2", delimiter=";", decimal=",") == [1234, 2]
    assert column("1,234", "2", delimiter=";", decimal=",") == [1.234, 2]
    assert read("a;b\n1.234;0,5\n").table.to_pylist() == [{"a": 1234, "b": 0.5}]


def test_settings_for_one_site_leave_a_clean_file_alone(read):
    options = {"decimal": ",", "encoding": "cp1251", "columns": ["weight", "Name", "age"]}
    assert read(CLEAN.encode("utf-8-sig"), **options).table.to_pydict() == VALUES


def test_a_file_with_no_header(read):
    rows = read("63.0,?,.7\n41.0,2,-1.5\n", "processed.va.data", columns=["age", "ca", "peak"])
    assert rows.table.to_pydict() == {"age": [63, 41], "ca": [None, 2], "peak": [0.7, -1.5]}
    assert rows.numbers.tolist() == [1, 2]


def test_header_row_settles_or_replaces_a_header(read):
    assert read("7,2\n1,2\n", header_row=1).table.to_pydict() == {"7": [1], "2": [2]}
    renamed = read(CLEAN, header_row=1, columns=["a", "b", "c"])
    assert renamed.table["b"].to_pylist() == [63, None, 41]


def test_headers_as_pandas_writes_them(read):
    table = read(",0,1,2,label\n0,.5,.6,.7,1\n1,.1,.2,.3,0\n").table
    assert table.column_names == ["column 1", "0", "1", "2", "label"]


def test_a_single_column(read):
    assert read('text\nhello there\n"a, b"\n').table["text"].to_pylist() == ["hello there", "a, b"]


def test_quotes_are_text_in_tab_separated_files_that_use_them_freely(read):
    texts = ['"Hi" she said, twice', '"Open', "Win; now", '"Whole"']
    lines = "".join(f"ham\t{text}\n" for text in texts)
    assert read(lines, "Messages", columns=["label", "text"]).table["text"].to_pylist() == texts


def test_quoting_settles_a_quote_across_lines(read):
    content = 'label\ttext\nham\t"one\nspam\ttwo"\n'
    assert read(content, quoting=False).table["text"].to_pylist() == ['"one', 'two"']
    assert read(content, quoting=True).table["text"].to_pylist() == ["one\nspam\ttwo"]


def test_other_encodings_and_delimiters(read):
    rows = read("n:city\n1:Киев\n".encode("cp1251"), "a.log", encoding="cp1251", delimiter=":")
    assert rows.table.to_pylist() == [{"n": 1, "city": "Киев"}]


REFUSED = [
    ("a;b\n1;2\n3;1.234\n", {}, r"'1\.234' in row 3 of site\.csv.*data\.decimal"),
    ('a,b\n1,"1,234"\n', {}, r"'1,234' in row 2 of site\.csv.*data\.decimal"),
    ("a;b\n1;1.5\n2;2,5\n", {}, r"mixes decimal marks: '1\.5' in row 2.*'2,5' in row 3"),
    ('x,tags\n0.5,3\n1.5,"1,2"\n', {}, r"'1,2' in row 3.*data\.decimal.*data\.verbatim"),
    ("63,1\n41,0\n", {}, r"row 1 of site\.csv \(63, 1\).*data\.columns.*data\.header_row"),
    ("ham\thello\nspam\twin\nham\tbye\n", {}, r"no header.*data\.columns"),
    (CLEAN, {"columns": ["a", "b", "c"]}, r"looks like one.*data\.header_row = 1"),
    (BODY, {"columns": ["a", "b"]}, r"Row 1 .* has 3 cells, but data\.columns has 2"),
    (BODY, {"columns": list("abcd")}, r"Row 1 .* has 3 cells, but data\.columns has 4"),
    (CLEAN, {"header_row": 9}, r"data\.header_row is 9"),
    (CLEAN + "Cy,5\n", {}, r"Row 5 of site\.csv \('Cy,5'\) has 2 cells.*data\.delimiter"),
    (CLEAN + "Cy,Jr,5,6\n", {}, r"Row 5 .* has 4 cells, but the header in row 1 has 3"),
    ("a,,c\n1,2,3\n4,5,6\n", {}, r"Row 2 .* '2' in column 2, which has no name in row 1"),
    ("a,,c\nd,e,f\ng,h,i\n", {}, r"Row 2 .* 'e' in column 2, which has no name in row 1"),
    ('a,b\n1,"x\ny"\n2,"open\n3,z\n', {}, r"Row 3 of site\.csv \('2,\"open'\).*data\.quoting"),
    ('a,b\r\n1,"open\r\n2,"x"\r\n', {}, r"Row 2 of site\.csv.*data\.quoting"),
    ('"a"\t"b"\n"1"\t"x"\n"2"\t"y', {}, r"Row 3 of site\.csv.*data\.quoting"),
    ('a\tb\nham\t"one\nspam\ttwo"\n', {}, r"row 2 of site\.csv.*data\.quoting"),
    (
        CLEAN + "Cy,old,1\n",
        {},
        r"'age'.*'old' in row 5 of site\.csv.*data\.missing.*data\.verbatim",
    ),
    ("n,x\n" + "".join(f"1,{i}\n1,unknown\n" for i in range(12)), {}, r"'unknown' in row 3"),
    ("n,x\n1,(5)\n2,(6)\n3,7\n", {}, r"'\(5\)' in row 2"),
    ("name,age\n,years\nAnn,5\nBo,6\n", {}, r"'years' in row 2"),
    (CLEAN + "Total,104,1346.75\n", {}, r"Row 5 of site\.csv \('Total'\) adds up"),
    (CLEAN + "Cy,5,-inf\n", {}, r"'weight' is infinite in row 5.*\"-inf\" to data\.missing"),
    ("1,2\n", {"columns": ["Age", "age"]}, r"same name, 'Age' and 'age'"),
    ("a,b\n1,Ђорђе\n2,Ѓ\n".encode("cp1251"), {}, r"line 2 of site\.csv.*data\.encoding"),
    (b"a,b\n1,\xe9\n", {"encoding": "utf-8"}, r"line 2 of site\.csv is not utf-8"),
    (bytes(range(256)), {}, "is not text"),
    (gzip.compress(CLEAN.encode())[:-12], {}, "Cannot read site.csv: it is damaged"),
    ("a,b\n", {}, "site.csv has no rows"),
    ("", {}, "site.csv is empty"),
    ("\n \n", {}, "site.csv is empty"),
    ("a," * 100_001, {}, "limit of 100,000 columns"),
]


@pytest.mark.parametrize(("content", "options", "message"), REFUSED, ids=[c[2] for c in REFUSED])
def test_a_doubtful_file_is_refused_with_the_cause(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_a_gzip_file_may_not_unpack_without_bound(read, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacked bytes"):
        read(gzip.compress(b"a,b\n" + b"0,0\n" * 10**6), "big.csv.gz")


def test_names_come_from_the_start_of_a_large_file(tmp_path):
    (tmp_path / "big.csv").write_bytes(b"a,b\n" + '1,"é\né"\n'.encode() * 500_000 + b"\x81")
    assert read_columns("big.csv", tmp_path, ReadSettings()) == ["a", "b"]


def test_types_follow_from_all_rows_of_a_long_file(read):
    table = read("a,b\n" + "1,2\n" * 20_000 + "1.5,02\n").table
    assert table.take([0, 20_000]).to_pydict() == {"a": [1.0, 1.5], "b": ["2", "02"]}


@pytest.mark.parametrize("options", [{"delimiter": "ab"}, {"encoding": "hex"}, {"columns": []}])
def test_bad_read_settings_are_refused(options):
    with pytest.raises(ValidationError):
        ReadSettings(**options)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    texts=st.lists(st.text(' ,;|"\n\ré1', max_size=6).map("x{}".format), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
)
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, delimiter):
    file, folder = io.StringIO(), tmp_path_factory.getbasetemp()
    csv.writer(file, delimiter=delimiter).writerows([("n", "text"), *enumerate(texts)])
    (folder / "written.csv").write_bytes(file.getvalue().encode())
    table = read_rows("written.csv", folder, ReadSettings()).table
    assert table.to_pydict() == {"n": list(range(len(texts))), "text": texts}
