"""Read a table, and predict for one."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from potluck.core.validation import validate
from potluck.data.readers import ReadSettings, read_rows


def read_table(path: str | os.PathLike[str], **settings: Any) -> pa.Table:
    """The table that a run would read. `settings` are reading keys of `[data]`, as `columns`."""
    return read_rows(os.fspath(path), Path(), validate(ReadSettings, settings)).table


def predict(
    run: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    **settings: Any,
) -> pa.Table:
    """One row of predictions for each row of a file, from a run's last model or its best."""
    from potluck.engine.trained import TrainedModel  # which imports PyTorch

    model = TrainedModel.open(Path(run), best)
    return model.predict(model.read(os.fspath(path), settings))
