"""Encode rows as a network's inputs, in the way that the sites agreed on."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from potluck.core.errors import abbreviate
from potluck.core.run_warnings import warn
from potluck.core.setup import Agreement
from potluck.data import images
from potluck.data.arrow_types import is_image_type
from potluck.data.column_blocks import map_columns
from potluck.data.imaging.cells import ImageColumn
from potluck.data.imaging.faults import warn_of_lost_contrast
from potluck.data.imaging.paths import image_path_columns
from potluck.data.readers.quantities import DATE, PERCENT
from potluck.data.rows import Indices, Rows, normalize_name
from potluck.models.backbones.preprocessing import NORMALIZATION_KEY, Preprocessing
from potluck.tasks.tabular import cells, unfamiliar, yes_no
from potluck.tasks.tabular.features import CATEGORIES_HINT

_BLOCK_ROWS = 8192
"""How many rows of a table are encoded at a time, so that they stay in the processor's cache."""
_UNIT_MEANINGS = {DATE: "the number of days since 1970-01-01", PERCENT: "a share: 13.5% is 0.135"}


class ModelInputs(ABC):
    """The encoding of a table's columns or of images, which all sites have agreed on."""

    shape: tuple[int, ...]
    """The shape of one encoded row."""
    preprocessing: Preprocessing | None = None
    """A pretrained model's own steps for preparing images, if the network is such a model."""

    @abstractmethod
    def encode(self, rows: Rows) -> Tensor:
        """Return the rows as one tensor, of float32 or of uint8 pixels."""

    def encode_lazily(self, rows: Rows) -> Tensor | images.LazyPixels:
        """Return the result of `encode`, or else large images that are decoded on demand."""
        return self.encode(rows)

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Describe the inputs for `potluck check`, as plain text for each heading."""

    @abstractmethod
    def instructions(self) -> str:
        """Explain how to prepare inputs without Potluck, in Markdown."""

    @abstractmethod
    def signature(self) -> object:
        """Return a value that is equal for two encodings if one network can take both."""

    def warnings(self) -> list[str]:
        return []

    def warn_of_unfamiliar(self, rows: Rows) -> None:  # noqa: B027
        """Warn if rows that are about to be predicted for are unlike the training rows."""

    def verbatim_columns(self) -> list[str]:
        """Name the columns that must be read as text, even if they look numeric."""
        return []


class TableInputs(ModelInputs):
    """A table's encoding: a standardised input for each number column, and one-hot categories."""

    def __init__(self, agreed: Agreement) -> None:
        self._agreed = agreed
        self._numbers: dict[str, int] = {}
        self._categories: dict[str, dict[str, int]] = {}
        self._lookups: dict[str, dict[str, int]] = {}
        width = 0
        for feature in agreed["features"]:
            if categories := feature.get("categories"):
                indices = {
                    cells.cell_key(name): index for index, name in enumerate(categories, width)
                }
                self._categories[feature["name"]] = indices
                self._lookups[feature["name"]] = (
                    yes_no.with_other_spellings(indices) if feature.get("yes_no") else indices
                )
                width += len(categories)
            else:
                self._numbers[feature["name"]] = width
                width += 1
        self.shape = (width,)
        self._number_positions = np.array(list(self._numbers.values()), np.int64)
        numbers = [feature for feature in agreed["features"] if "mean" in feature]
        self._means = np.array([feature["mean"] for feature in numbers])
        # A constant column's weights are never trained, so other values in it must not reach them.
        self._scales = np.array([np.inf if f.get("constant") else f["scale"] for f in numbers])
        self._limits = np.array([feature.get("limit", np.inf) for feature in numbers])
        self._has_heavy_tail = np.array([feature.get("asinh", False) for feature in numbers], bool)
        self._number_features = numbers

    def encode(self, rows: Rows) -> Tensor:
        def look_up(column: str) -> Indices:
            return cells.read_categories(rows, column).lookup(self._lookups[column])

        numbers = self.read_numbers(rows)
        categories = map_columns(look_up, list(self._lookups), len(rows))
        encoded = np.zeros((len(rows), *self.shape), np.float32)

        def fill(span: slice) -> None:
            block = encoded[span]
            block[:, self._number_positions] = self._scale(numbers[:, span]).T
            starts = np.arange(0, block.size, self.shape[0])
            for indices in categories:
                block.reshape(-1)[(starts + indices[span])[indices[span] >= 0]] = 1

        spans = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(rows), _BLOCK_ROWS)]
        map_columns(fill, spans, len(rows))
        return torch.from_numpy(encoded)

    def _scale(self, numbers: cells.Floats) -> cells.Floats:
        """Return numbers, which are given as [columns, rows], as the network takes them."""
        values: cells.Floats = (numbers - self._means[:, None]) / self._scales[:, None]
        np.clip(values, -self._limits[:, None], self._limits[:, None], out=values)
        values[self._has_heavy_tail] = np.arcsinh(values[self._has_heavy_tail])
        values[np.isnan(values)] = 0
        return values

    def read_numbers(self, rows: Rows) -> cells.Floats:
        """Return the number columns before scaling, as [columns, rows] with NaN where missing.

        A column that held 0 and 1 in training may hold any spelling of no and yes.
        """
        spelled = {}
        for index, feature in enumerate(self._number_features):
            if feature["name"] in rows.standard_numbers:
                continue
            is_text = not cells.is_numeric_type(rows.column(feature["name"]).type)
            if is_text and unfamiliar.is_flag(feature):
                words = cells.read_categories(rows, feature["name"])
                keys = set(map(cells.cell_key, words.spellings)) - cells.MISSING_NUMBERS
                if yes_no.are_spellings(keys):
                    spelled[index] = words.map(lambda key: yes_no.MEANINGS.get(key, np.nan), float)
        plain = [name for index, name in enumerate(self._numbers) if index not in spelled]
        values = cells.read_numbers(rows, plain, CATEGORIES_HINT)
        for index, flags in spelled.items():
            values = np.insert(values, index, flags, axis=0)
        return values

    def warn_of_unfamiliar(self, rows: Rows) -> None:
        shares, found = self._agreed.get("usable_shares", {}), dict[str, list[str]]()
        for feature, values in zip(self._number_features, self.read_numbers(rows), strict=True):
            share = shares.get(feature["name"], 1)
            found[feature["name"]] = list(unfamiliar.describe_numbers(rows, feature, values, share))
        for column, known in self._lookups.items():
            is_known = cells.read_categories(rows, column).lookup(known) >= 0
            share = shares.get(column, 1)
            found[column] = list(unfamiliar.describe_categories(rows, column, is_known, share))
        for column, texts in found.items():
            redacted = f"Column {column!r} has values or gaps that are unlike the training rows'."
            for text in texts:
                warn(text, redacted=redacted)

    def signature(self) -> object:
        return {
            normalize_name(name): index
            for name, index in (self._numbers | self._categories).items()
        }

    def describe(self) -> dict[str, str]:
        categories = [f"{name} ({len(known)})" for name, known in self._categories.items()]
        lists = {
            "Numbers": list(map(_describe_number, self._number_features)),
            "Categories": categories,
            "Left out": list(self._agreed["left_out"]),
        }
        return {heading: abbreviate(items, 40) for heading, items in lists.items() if items}

    def instructions(self) -> str:
        lines = [
            "Each row is these columns, in this order. A missing number is 0 after scaling. "
            "Categories are compared without regard to case or spacing, and any other value is "
            "all zeros.\n"
        ]
        for feature in self._agreed["features"]:
            if categories := feature.get("categories"):
                encoding = (
                    f"one input for each of `{categories}`, 1 where it matches and otherwise 0"
                )
                if feature.get("yes_no"):
                    encoding += ". Other spellings of yes and no, such as 1 and 0, match too"
            elif feature.get("constant"):
                encoding = "always 0, as it never varied in training"
            else:
                encoding = f"`(x - {feature['mean']!r}) / {feature['scale']!r}`"
                if "limit" in feature:
                    encoding += f", clipped to lie from -{feature['limit']} to {feature['limit']}"
                if feature.get("asinh"):
                    encoding = f"`asinh` of {encoding}"
                if unit := feature.get("unit"):
                    encoding += (
                        f", where `x` is {_UNIT_MEANINGS.get(unit, f'the amount in {unit}')}"
                    )
            lines.append(f"- `{feature['name']}`: {encoding}")
        return "\n".join(lines)

    def warnings(self) -> list[str]:
        left_out = self._agreed["left_out"]
        reasons = [f"Column {name!r} is left out: {why}." for name, why in left_out.items()]
        return [*reasons, *self._agreed["notes"]]

    def verbatim_columns(self) -> list[str]:
        return list(self._categories)


def _describe_number(feature: Agreement) -> str:
    """Return a number column's name, with its unit and any taming, as in "cost ($, heavy tail)"."""
    tamings = {"limit": "wild cells limited", "asinh": "heavy tail"}
    remarks = [feature.get("unit"), *(text for key, text in tamings.items() if key in feature)]
    remark = ", ".join(filter(None, remarks))
    return f"{feature['name']} ({remark})" if remark else str(feature["name"])


class ImageInputs(ModelInputs):
    """The encoding of a column of images: pixels, resized to one shape."""

    def __init__(self, agreed: Agreement) -> None:
        self._column: str = agreed["column"]
        self._format = images.PixelFormat.from_agreement(agreed)
        self.shape = self._shape = self._format.shape
        if NORMALIZATION_KEY in agreed:
            self.preprocessing = Preprocessing.from_agreement(agreed)

    def encode(self, rows: Rows) -> Tensor:
        return images.read_pixels(rows, self._column_in(rows), self._format)

    def encode_lazily(self, rows: Rows) -> Tensor | images.LazyPixels:
        column = ImageColumn(rows, self._column_in(rows))
        warn_of_lost_contrast(column, self._format.intensity)
        return images.open_pixels(column, self._format)

    def _column_in(self, rows: Rows) -> str:
        """Name the agreed column, or else the only column of images that these rows have."""
        if rows.has(self._column):
            return self._column
        found = [item.name for item in rows.table.schema if is_image_type(item.type)]
        found = found or image_path_columns(rows)
        return found[0] if len(found) == 1 else self._column

    def signature(self) -> object:
        return self._shape.channels

    def describe(self) -> dict[str, str]:
        described = {"Images": f"{self._shape_in_words()}, from column {self._column!r}"}
        if (intensity := self._format.intensity).rule != "8-bit":
            described["Values"] = intensity.describe()
        return described

    def instructions(self) -> str:
        if steps := self.preprocessing:
            return (
                f"Each image is upright and RGB. It is {steps.describe_resizing()}. Its pixels are "
                f"{self._format.intensity.describe()}, to lie from 0 to 1, and then normalised "
                f"with the means {steps.mean} and the standard deviations {steps.std}. "
                "Transparent parts are white."
            )
        text = (
            f"Each image is upright, resized (bilinear) to {self._shape_in_words()}, with "
            f"channels first and pixels {self._format.intensity.describe()}, so that they lie from "
            "0 to 1. Transparent parts are white."
        )
        if self._format.intensity.rule != "8-bit":
            text += " Values are scaled and clipped before resizing, and NaN becomes 0."
        if self._format.slices:
            text += (
                " A volume's axes point to the head, the back and the left. The slices of its "
                "first channel come first, and all slices are the network's channels."
            )
        return text

    def _shape_in_words(self) -> str:
        channels, height, width = self._shape
        slices = self._format.slices
        channels //= slices or 1
        colors = {1: "grey", 3: "RGB"}.get(channels, f"{channels} channels")
        return f"{f'{slices} slices, ' if slices else ''}{height} high by {width} wide, {colors}"


def agreed_inputs(agreed: Agreement) -> ModelInputs:
    """Return the encoding that is described under "inputs" in the result of `Task.agree`."""
    return ImageInputs(agreed) if agreed["kind"] == "image" else TableInputs(agreed)
