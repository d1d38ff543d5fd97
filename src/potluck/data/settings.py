"""The `[data]` table of a recipe."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from potluck.core.settings import Count, OneOrMore, Positive, Share
from potluck.data.partitions import Partition
from potluck.data.readers import ReadSettings
from potluck.data.rows import normalize_name

SourceName = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)
]

ValidationSetting = Annotated[
    Annotated[Share, Tag("float")]
    | Annotated[SourceName, Tag("str")]
    | Annotated[dict[str, SourceName], Tag("dict")],
    Discriminator(
        lambda v: "dict" if isinstance(v, dict) else "str" if isinstance(v, str | Path) else "float"
    ),
]

FoldSetting = Annotated[
    Annotated[list[Count], Field(min_length=2, max_length=2), Tag("list")]
    | Annotated[str, Field(min_length=1), Tag("str")],
    Discriminator(lambda v: "str" if isinstance(v, str) else "list"),
]


class DataSettings(ReadSettings):
    """Where a run's data comes from, and which rows are used to train, validate and test."""

    root: Path = Path()
    """The folder that the recipe's relative paths start from. The default is the recipe's own."""
    sites: dict[str, SourceName] | None = None
    """Each site's name and its source: a file, a folder or a Hugging Face data set."""
    path: SourceName | None = None
    """One source, which `partition` divides among sites. Without a partition, it is one site."""
    partition: Partition | None = None
    """How the rows of `path` are divided among simulated sites."""
    dataset: str | None = None
    """The name under which real sites registered their data."""
    group: Annotated[str, Field(min_length=1)] | None = None
    """The column that says which person a row belongs to, such as "patient_id".

    One person's rows then stay together in splits and samples, are one record for privacy, and
    count once against a minimum count. The column is never an input, and never leaves a site.
    """
    not_ids: OneOrMore[str] | None = None
    """Columns that look like ids but identify nobody, so that a site may name their values.

    It applies to simulations. At a real site the owner decides, with `potluck site add --not-ids`.
    """
    test: SourceName | dict[str, SourceName] | None = None
    """The test rows, which give the headline metrics.

    Give one source for the whole run, or a table that gives a source for each site's name. That
    table may also name sites that do not train.
    """
    test_only: OneOrMore[str] = Field(default_factory=list)
    """Sites that never train: all their rows are test rows."""
    validation: ValidationSetting = 0.2
    """The share of each site's rows that is held out for validation.

    Instead of a share, give one source of validation rows, or a table of sources by site.
    """
    fold: FoldSetting | None = None
    """The one fold of a cross-validation that is the test rows. `evaluate.folds` sets it.

    It is a fold's number and the number of folds, as in [2, 5], or the site that is left out.
    """
    train_on_validation: bool = False
    """Train on the validation rows too.

    The validation scores are then too optimistic, and the results say so.
    """
    limit: Count | None = None
    """Use at most this many rows of each training source, drawn at random."""
    sample: Annotated[Positive, Field(le=1)] = 1.0
    """The share of each site's rows to use."""
    sample_from: Literal["train", "validation", "both"] = "both"
    """The rows that `sample` applies to: training rows, validation rows, or both."""
    unusable: Literal["drop", "error"] = "drop"
    """Whether an unusable row is dropped, or stops the run with an error.

    A row is unusable if it lacks its label or answer, or if its image cannot be read.
    """

    @model_validator(mode="before")
    @classmethod
    def _test_left_out_site(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("fold"), str):
            return given | {"test_only": given.get("test_only") or [given["fold"]]}
        return given

    @field_validator("sites", "test", "validation", mode="before")
    @classmethod
    def _check_names(cls, sources: Any) -> Any:
        if sources == {}:
            raise ValueError('names no site. Write it as { north = "north.csv" }.')
        if isinstance(sources, dict) and not all(str(name).strip() for name in sources):
            raise ValueError("a site needs a name.")
        return sources

    @field_validator("validation")
    @classmethod
    def _check_share(cls, given: Any) -> Any:
        if isinstance(given, str) and re.fullmatch(r"[\d.,]+ *%?", given):
            raise ValueError("write a share as a number without quotes, such as 0.2.")
        return given

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.sites and self.path:
            raise ValueError("give sites (a source for each) or path (one to divide), not both.")
        if isinstance(self.fold, list) and not (self.fold[0] <= self.fold[1] > 1):
            raise ValueError("fold is a fold's number and the number of folds, as in [2, 5].")
        if self.fold and (self.test or self.test_only not in ([], [self.fold])):
            raise ValueError("fold chooses the test rows. Remove test and test_only.")
        if self.partition and not self.path:
            raise ValueError("partition divides path. Set path, or remove partition.")
        site_column = self.partition and self.partition.column
        if self.group and site_column and normalize_name(self.group) == normalize_name(site_column):
            raise ValueError(
                "group and partition name the same column, so sites would be named by people's "
                "ids. Remove group, or divide by another column."
            )
        if self.train_on_validation and isinstance(self.validation, str):
            raise ValueError(
                "train_on_validation needs validation rows that belong to a site. Give validation "
                'as a share, or as { north = "north-validation.csv" }.'
            )
        return self

    @property
    def is_csv_or_idx(self) -> bool:
        """Whether every source is a CSV, TSV or IDX file that is read without an opener."""
        sources: list[object] = []
        for given in self.path, self.sites, self.test, self.validation:
            sources += given.values() if isinstance(given, dict) else [given]
        files = (source.lower() for source in sources if isinstance(source, str))
        endings = ".csv", ".tsv", "-ubyte", "-ubyte.gz"
        return not self.opener and all(file.endswith(endings) for file in files)

    @property
    def held_out(self) -> float:
        """The share of a site's own rows that is held out for validation."""
        return self.validation if isinstance(self.validation, float) else 0.0
