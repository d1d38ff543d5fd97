"""`potluck.read_table` and `potluck.predict`."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from potluck.core.validation import validate
from potluck.data.readers import ReadSettings, read_rows


def read_table(path: str | os.PathLike[str], **settings: Any) -> pa.Table:
    """Read a data file as a run would, and return it as an Arrow table.

    `settings` are those keys of a recipe's `[data]` that say how a file is read, such as
    `columns=["age", "dose"]`.
    """
    return read_rows(os.fspath(path), Path(), validate(ReadSettings, settings)).table


def predict(
    run: str | os.PathLike[str],
    path: str | os.PathLike[str] | Any,
    *,
    best: bool = False,
    site: str | None = None,
    rows_from: str | None = None,
    device: str = "auto",
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> pa.Table:
    """Make a prediction for each row of the file at `path`, and return them as an Arrow table.

    In place of a path, you may give a DataFrame, an Arrow table, a dict of columns or a list of
    dicts. Rows that are unlike the training rows are named in a warning.

    `run` is the folder of a run or of an exported model. The last round's model is used, unless
    `best` asks for the round with the best validation score, or `site` for that site's personalised
    model. `device` is where a network computes, as in a recipe. `settings` say how the file is
    read, as for `read_table`.

    The rows go through the recipe's `[prepare]`. `rows_from` names a site in `prepare.sites` whose
    own steps they need too.

    A segmentation writes a mask for each image into the new folder `out`. Its table has the size
    of each class, and the scores of any image that comes with its true mask.
    """
    from potluck.engine.results.site_models import open_model  # which imports PyTorch

    model = open_model(Path(run), best, site).on(device).for_rows_from(rows_from)
    source = os.fspath(path) if isinstance(path, str | os.PathLike) else path
    return model.predict(model.read(source, settings), Path(out) if out else None)
