"""Tables that are read by blocks of columns, or in threads, give what each cell says."""

import pickle
import random

import numpy as np
import pyarrow as pa
import pytest

from potluck.core.errors import InputError
from potluck.data import column_blocks
from potluck.data.readers import ReadSettings, read_rows, type_inference
from potluck.data.rows import Rows

USUAL_CELLS = [
    lambda rng: str(rng.randint(-50, 5000)),
    lambda rng: f"{rng.gauss(0, 9):.4f}",
    lambda rng: f"{rng.uniform(1, 99):.3f}",
    lambda rng: f"{rng.uniform(1, 99):.3f}".replace(".", ","),
    lambda rng: f"{rng.gauss(0, 9):.2f}".replace(".", ","),
    lambda rng: f"{rng.randint(0, 9)}.0",
]
ODD_CELLS = [
    *("", " ", "NA", "?", "nan", "-nan", "inf", "1e400", "007", "-0", "+1", "+12345678", " 3 "),
    *("1234567890123456", "-0000000000000001", "1,234", "1.234", "1,5", ".5", "5.", "1E-3", "1e"),
    *("0x1F", "00.5", "-999", "1 000", "1e15", "x"),
]


@pytest.fixture(params=["blocks", "threads"])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(column_blocks, "_BLOCK_CELLS", 64)
    if request.param == "threads":
        monkeypatch.setattr(column_blocks, "_ROWS_FOR_THREADS", 1)


def read_columns(folder, columns, delimiter="\t", **settings):
    lines = [[f"c{at}" for at in range(len(columns))], *zip(*columns, strict=True)]
    (folder / "site.csv").write_text("\n".join(map(delimiter.join, lines)))
    return read_rows("site.csv", folder, ReadSettings(header_row=1, **settings))


def test_each_cell_of_a_wide_table_is_what_python_reads(tmp_path, small_blocks):
    rng = random.Random(0)
    makers = [*USUAL_CELLS[:3], USUAL_CELLS[5]] * 10
    columns = [[make(rng) if rng.random() < 0.9 else "" for _ in range(20)] for make in makers]
    columns[7][18] = "NA"
    expected = [[float(cell) if cell not in ("", "NA") else None for cell in c] for c in columns]
    columns[8][19] = "007"
    expected[8] = [cell or None for cell in columns[8]]

    table = read_columns(tmp_path, columns).table

    assert [column.to_pylist() for column in table.columns] == expected
    assert table.schema.types[:4] == [pa.int64(), pa.float64(), pa.float64(), pa.int64()]


def test_plain_numbers_are_read_as_the_patterns_read_them(tmp_path, monkeypatch):
    def outcome(columns, delimiter, settings):
        try:
            return read_columns(tmp_path, columns, delimiter, **settings).table
        except InputError as error:
            return str(error)

    rng, tables = random.Random(1), 0
    for _ in range(60):
        makers = rng.choices(rng.sample(USUAL_CELLS, 2), k=4)
        columns = [[make(rng) for _ in range(20)] for make in makers]
        for _ in range(rng.randint(0, 2)):
            rng.choice(columns)[rng.choice([0, 19])] = rng.choice(ODD_CELLS)
        settings = rng.choice([{}, {}, {"missing": ["-999"]}, {"decimal": ","}, {"decimal": "."}])
        case = columns, rng.choice("\t;"), settings
        by_blocks = outcome(*case)
        with monkeypatch.context() as patch:
            patch.setattr(type_inference, "read_plain_numbers", lambda *_: {})
            assert by_blocks == outcome(*case), case
        tables += isinstance(by_blocks, pa.Table)
    assert 20 < tables < 60


def test_the_error_is_that_of_the_first_faulty_column(tmp_path, small_blocks):
    columns = [[f"{row}.5" for row in range(20)] for _ in range(9)]
    columns[4][19], columns[8][0] = "inf", "-inf"
    with pytest.raises(InputError, match="'c4' is infinite in row 21 "):
        read_columns(tmp_path, columns)


def test_taken_rows_keep_their_cells_and_forget_what_was_remembered(small_blocks):
    table = pa.table({"Age": [30, None, 50], "ward": ["b", "a", None]})
    rows = Rows(table, "site.csv", np.arange(1, 4))
    assert rows.encoded("ward").dictionary.to_pylist() == ["b", "a", None]

    taken = rows.take(np.array([2, 1]))

    assert taken.column("age").to_pylist() == [50, None]
    assert taken.encoded("ward").dictionary.to_pylist() == [None, "a"]
    assert rows.without("age").standard_numbers == {}
    nobody = rows.take(np.arange(0))
    assert nobody.table == table.slice(0, 0)
    assert nobody.encoded("ward").to_pylist() == []


def test_no_rows_of_a_column_of_images_are_still_an_array():
    images = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((2, 3, 3), np.uint8))
    nobody = column_blocks.take_rows(pa.table({"image": images}), np.arange(0))
    assert nobody["image"].combine_chunks() == images[:0]


def test_rows_are_no_larger_than_their_cells_when_sent_to_a_worker(tmp_path):
    rows = read_columns(tmp_path, [[f"{row}.5" for row in range(200)]] * 50)
    for name in rows.column_names:
        rows.encoded(name)
    assert len(pickle.dumps(rows)) < 1.2 * 8 * 200 * 50


def test_floats_are_the_same_however_arrow_has_cut_the_columns():
    whole, halves = [[7, 1, None], [3, 4]], [[7.0], [0.5, None, 1.5], [], [None]]
    columns = [pa.chunked_array(whole, pa.int64()), pa.chunked_array(halves, pa.float64())]
    values = column_blocks.to_floats(pa.table(columns, ["a", "b"]).slice(1), [1, 0])
    np.testing.assert_array_equal(values, [[0.5, np.nan, 1.5, np.nan], [1, np.nan, 3, 4]])
