"""The commands that use a trained model: `predict`, `chat` and `export`."""

import sys
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Option

from potluck.cli.options import (
    AsJson,
    DeviceOption,
    Merge,
    NewFolder,
    ReadOverrides,
    require_new_path,
    require_path,
)
from potluck.cli.output import print_json
from potluck.core import disk
from potluck.core.csv_writing import write_csv
from potluck.core.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from potluck.data.rows import Rows
    from potluck.engine.results.models import TrainedModel

NEW_CONVERSATION = "/new"


class ExportFormat(StrEnum):
    """The formats in which `export` writes a model."""

    POTLUCK = "potluck"
    ONNX = "onnx"
    XGBOOST = "xgboost"


RunPath = Annotated[
    Path, Argument(metavar="RUN", help="The folder of a run, or of an exported model.")
]
Best = Annotated[
    bool,
    Option(
        "--best",
        help="Use the model of the round with the best validation score, in place of the last "
        "round's.",
    ),
]
OwnSite = Annotated[
    str | None,
    Option(
        "--site",
        metavar="NAME",
        help="Use this site's personalised model, in place of the global model.",
    ),
]

RowsFrom = Annotated[
    str | None,
    Option(
        metavar="SITE",
        help="Prepare the rows as this site did, with its steps in the recipe's prepare.sites.",
    ),
]


def predict(
    run: RunPath,
    file: Annotated[
        str,
        Argument(metavar="FILE", help="The rows or images to predict for. They need no labels."),
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Write the predictions to this new .csv or .parquet file. For a segmentation, "
            "name a new folder to write a mask for each image.  [default: print them as CSV]",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="Copy an input column, such as an id, into the output. Repeatable.",
        ),
    ] = None,
    best: Best = False,
    site: OwnSite = None,
    rows_from: RowsFrom = None,
    reading: ReadOverrides = None,
    device: DeviceOption = "auto",
    as_json: AsJson = False,
) -> None:
    """Make a prediction for each row of a file."""
    require_path(run, "run")
    masks = None
    if out and out.suffix.lower() not in (".csv", ".parquet"):
        masks, out = out, None
    if out:
        _check_output_file(out, as_json)
    from potluck.engine.recipes.reading import parse_reading
    from potluck.engine.results.site_models import open_model
    from potluck.tracking.terminal import print_notice

    settings = parse_reading(reading or [])
    model = open_model(run, best, site).on(device).for_rows_from(rows_from)
    if masks and not model.segmentation:
        raise InputError(f"--out should end in .csv or .parquet, which {masks} does not.")
    rows = model.read(file, settings)
    table = _prepend_columns(_kept_columns(rows, keep or []), model.predict(rows, masks))
    if masks:
        print_notice(f"Wrote {len(table):,} masks to {masks}.")
    elif model.segmentation:
        print_notice("No masks were written. To write them, give --out a new folder.")
    if out:
        _save_predictions(table, out)
        print_notice(f"Wrote {len(table):,} predictions to {out}.")
    elif as_json:
        print_json(table.to_pylist())
    else:
        _write_table_as_csv(table, sys.stdout)


def chat(
    run: RunPath,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="A system message, which opens each conversation.")
    ] = None,
    best: Best = False,
    site: OwnSite = None,
    device: DeviceOption = "auto",
) -> None:
    """Talk to the language model that a run trained.

    Each line that you type, or pipe in, is one message. The line /new starts a new conversation.
    """
    require_path(run, "run")
    from potluck.engine.results.site_models import open_model

    _converse(open_model(run, best, site).on(device), system)


def export(
    run: RunPath,
    folder: NewFolder,
    best: Best = False,
    site: OwnSite = None,
    merge: Merge = False,
    format: Annotated[
        ExportFormat,
        Option(
            metavar="NAME",
            help="The model's format: potluck, onnx or xgboost. With onnx, a model for tables or "
            "images is written as model.onnx, with the preparation of its inputs. With xgboost, "
            "boosted trees are written as model.json, which XGBoost loads.",
        ),
    ] = ExportFormat.POTLUCK,
    rows_from: RowsFrom = None,
) -> None:
    """Copy a run's model into a folder, for use without Potluck.

    The folder also gets MODEL_CARD.md, which says what the model learned from and how well it did.
    """
    require_path(run, "run")
    if rows_from and format != ExportFormat.ONNX:
        raise InputError("--rows-from is only for --format onnx, which holds the preparation.")
    from potluck.engine.results.site_models import open_model
    from potluck.tracking.terminal import print_result

    open_model(run, best, site).for_rows_from(rows_from).export(folder, merge, format)
    print_result(folder)


def _check_output_file(out: Path, as_json: bool) -> None:
    if as_json:
        raise InputError("Give --out for a file, or --json to print, not both.")
    require_new_path(out)
    if not out.parent.is_dir():  # checked now, because predicting may take hours
        raise InputError(f"Cannot write {out}: there is no folder {out.parent}.")


def _kept_columns(rows: "Rows", names: Sequence[str]) -> dict[str, "pa.ChunkedArray"]:
    """Return the input columns that `--keep` names. An image column becomes its paths."""
    import pyarrow as pa

    kept = {}
    for name in names:
        column = rows.column(name)
        if pa.types.is_struct(column.type) and "path" in column.type.names:
            column = column.flatten()[column.type.get_field_index("path")]
        kept[name] = column
    return kept


def _prepend_columns(kept: dict[str, "pa.ChunkedArray"], predictions: "pa.Table") -> "pa.Table":
    """Insert the input columns that `--keep` names before the columns of predictions.

    If a prediction column has the same name, the input column gets the prefix "input_".
    """
    for position, (name, column) in enumerate(kept.items()):
        while name in predictions.column_names:
            name = f"input_{name}"
        predictions = predictions.add_column(position, name, column)
    return predictions


def _save_predictions(table: "pa.Table", out: Path) -> None:
    import pyarrow.parquet as pq

    try:
        with disk.replacing(out) as draft:
            if out.suffix.lower() == ".parquet":
                pq.write_table(table, draft)
            else:
                with draft.open("w", encoding="utf-8", newline="") as file:
                    _write_table_as_csv(table, file)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}.") from error


def _write_table_as_csv(table: "pa.Table", file: TextIO) -> None:
    rows = (
        row
        for batch in table.to_batches(max_chunksize=10_000)
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
    )
    write_csv(table.column_names, rows, file)


def _converse(model: "TrainedModel", system: str | None) -> None:
    """Answer each line of standard input, printing the answer as it is generated."""
    from potluck.data.conversations import ChatMessage
    from potluck.tracking.terminal import safe_text, stdout_console

    def print_fragment(fragment: str) -> None:
        stdout_console.print(safe_text(fragment), end="", soft_wrap=True)

    generate_reply = model.writer
    opening = [ChatMessage("system", system)] if system else []
    messages = list(opening)
    for line in _input_lines():
        if line == NEW_CONVERSATION:
            messages = list(opening)
        elif line:
            messages.append(ChatMessage("user", line))
            messages.append(ChatMessage("assistant", generate_reply(messages, print_fragment)))
            stdout_console.print()


def _input_lines() -> Iterator[str]:
    """Yield the lines of standard input, with a prompt before each if a person is typing."""
    from potluck.tracking.terminal import print_notice, stderr_console

    is_interactive = sys.stdin.isatty()
    if is_interactive:
        print_notice(f"{NEW_CONVERSATION} starts a new conversation, and Ctrl-D ends.")
    while True:
        if is_interactive:
            stderr_console.print("> ", end="")
        if not (line := sys.stdin.readline()):
            return
        yield line.strip().encode(errors="replace").decode()
