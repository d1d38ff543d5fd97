"""The segmentation's objective: it trains on patches, and predicts whole images by windows."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from potluck.core.errors import abbreviate, import_extra
from potluck.data.examples import Batch, Examples
from potluck.data.imaging.cells import ImageColumn
from potluck.data.imaging.scan import Scan
from potluck.data.rows import Rows
from potluck.tasks.base import Objective
from potluck.tasks.learner import Observer, Tally
from potluck.tasks.segmentation.cases import CaseExamples, CaseFormat, CaseReader
from potluck.tasks.segmentation.grid import format_sides, resample
from potluck.tasks.segmentation.network import SegmentationNetwork
from potluck.tasks.segmentation.patches import PADDING, Flip, cut_patch
from potluck.tasks.segmentation.scores import dice_and_cross_entropy, score_case, score_names

WINDOW_OVERLAP = 0.5
"""The share of a side by which one sliding window overlaps the next."""
_WINDOWS_AT_ONCE = 4


class SegmentationObjective(Objective):
    """A network that gives each pixel a class, with its loss, its scores and its predictions."""

    def __init__(
        self, image: str, mask: str, flip: Flip, format: CaseFormat, network: SegmentationNetwork
    ) -> None:
        """`image` and `mask` name the columns of images and of masks."""
        self.image, self.mask, self.format = image, mask, format
        self._flip = flip
        self._network = network

    @property
    def gains_from_bf16(self) -> bool:
        return True

    def build(self) -> nn.Module:
        return self._network.build()

    def save(self, model: nn.Module, folder: Path) -> None:
        """Write the weights, the network's source and a README on how to use them."""
        super().save(model, folder)
        self._network.write_source(folder, WINDOW_OVERLAP)

    def load(self, folder: Path) -> nn.Module:
        return self._network.load(folder)

    def describe(self) -> dict[str, str]:
        return {
            "Images": self.format.grid.describe(),
            "Values": self.format.intensity.describe(),
            "Patches": format_sides(self.format.grid.patch),
            "Classes": self.format.classes.describe(),
        }

    def verbatim_input_columns(self) -> list[str]:
        return [self.image, self.mask]

    # Training

    def reader_of(self, rows: Rows) -> CaseReader:
        """Return a reader of these rows' images and masks."""
        return CaseReader(ImageColumn(rows, self.image), ImageColumn(rows, self.mask), self.format)

    def encode(self, rows: Rows) -> CaseExamples:
        return CaseExamples.of(self.reader_of(rows))

    def concatenate_examples(self, parts: Sequence[Examples]) -> Examples:
        cases = [part for part in parts if isinstance(part, CaseExamples)]
        if len(cases) < len(parts):
            return super().concatenate_examples(parts)
        return CaseExamples([place for part in cases for place in part.places])

    def split_micro_batches(self, batch: Batch) -> list[Batch]:
        """Cut the patches now, so that whole images are never copied to the device."""
        return [self._patches(batch)]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        batch = self._patches(batch)
        return dice_and_cross_entropy(model(batch.inputs), batch.targets)

    def _patches(self, batch: Batch) -> Batch:
        """Return a random patch of each case in a batch. A batch of patches stays as it is."""
        if isinstance(batch.inputs, Tensor):
            return batch
        patches = [
            cut_patch(image, own["mask"], own["landmarks"], self.format.grid.patch, self._flip)
            for image, own in zip(batch.inputs, batch.targets, strict=True)
        ]
        images, masks = map(torch.stack, zip(*patches, strict=True))
        return Batch(images, masks, batch.weight)

    # Evaluation

    def tally(self, model: nn.Module, batches: Iterable[Batch], observe: Observer | None) -> Tally:
        """Score each case against its original mask, and return the sums over the cases."""
        names = self.format.classes.names
        scores = {name: {"sum": 0.0, "cases": 0} for name in score_names(names)}
        loss = weight = 0.0
        for batch in batches:
            for image, own in zip(batch.inputs, batch.targets, strict=True):
                logits = self._slide(model, image, image.device)
                loss += dice_and_cross_entropy(logits[None], own["mask"][None].cpu()).item()
                weight += 1
                truth = own["original"].cpu().numpy()
                predicted = _likeliest_classes(logits, truth.shape)
                for name, value in score_case(truth, predicted, names).items():
                    scores[name]["sum"] += value
                    scores[name]["cases"] += 1
                if observe:
                    observe([truth], [predicted])
        return {"loss": loss, "weight": weight, "scores": scores}

    def metrics(self, tally: Tally) -> dict[str, float]:
        scores = ((name, tally["scores"][name]) for name in score_names(self.format.classes.names))
        means = {name: sums["sum"] / sums["cases"] for name, sums in scores if sums["cases"]}
        return super().metrics(tally) | means

    def warnings_from_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        objects = self.format.classes.names[1:]
        missed = [name for name in objects if metrics.get(f"dice_{name}", metrics.get("dice")) == 0]
        if not missed:
            return []
        return [
            f"The model finds no pixel of these classes in any held-out image: "
            f"{abbreviate(missed)}. Train for more rounds, and look at the masks with "
            "`potluck check --draw`."
        ]

    def _slide(self, model: nn.Module, image: Tensor, device: torch.device) -> Tensor:
        """Return the logits of a whole image on the CPU, blended from overlapping windows."""
        logits: Tensor = import_extra("monai.inferers", "imaging").sliding_window_inference(
            image[None].cpu(),
            self.format.grid.patch,
            _WINDOWS_AT_ONCE,
            lambda windows: model(windows).float(),
            WINDOW_OVERLAP,
            mode="gaussian",
            cval=PADDING,
            sw_device=device,
        )
        return logits[0]

    # Prediction

    def predict(self, model: nn.Module, rows: Rows, device: torch.device) -> pa.Table:
        return self.segment(model, rows, device, folder=None)

    @torch.no_grad()
    def segment(
        self, model: nn.Module, rows: Rows, device: torch.device, folder: Path | None
    ) -> pa.Table:
        """Segment each row's image, write its mask into `folder`, and return a table of the cases.

        The table has each class's size, and the scores of the cases that have a true mask.
        """
        images, classes = ImageColumn(rows, self.image), self.format.classes
        self.format.check_images(images)
        truths = self.reader_of(rows) if rows.has(self.mask) else None
        table: list[dict[str, Any]] = []
        for index, name in enumerate(_mask_names(images)):
            scan = images.read(index)
            logits = self._slide(model, self.format.pixels_of(scan), device)
            predicted = _likeliest_classes(logits, scan.size)
            case: dict[str, Any] = {"case": name}
            if folder:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                path = scan.save_mask(classes.as_values(predicted), folder / name)
                case["file"] = path.relative_to(folder).as_posix()
            case |= _class_sizes(predicted, scan, classes.names)
            if truths and truths.masks.cells[index].is_valid:
                scores = score_case(truths.read_classes(index), predicted, classes.names)
                case |= {name: scores.get(name) for name in score_names(classes.names)}
            table.append(case)
        columns = dict.fromkeys(column for case in table for column in case)
        return pa.table({column: [case.get(column) for case in table] for column in columns})


def _likeliest_classes(logits: Tensor, size: Sequence[int]) -> NDArray[np.uint8]:
    """Return the likeliest class of each pixel, once the logits are resampled to `size`.

    They are resampled one class at a time, because all classes of a large scan may not fit in
    memory.
    """
    best = torch.full(tuple(size), -math.inf)
    classes = torch.zeros(tuple(size), dtype=torch.uint8)
    for number, own in enumerate(logits.softmax(dim=0)):
        chances = resample(own[None], size)[0]
        classes.masked_fill_(chances > best, number)
        best = torch.maximum(best, chances)
    return classes.numpy()


def _class_sizes(
    predicted: NDArray[np.uint8], scan: Scan, names: Sequence[str]
) -> Iterator[tuple[str, float]]:
    """Yield each class's pixels, and its mm² or mm³ if the image has a spacing, by column name."""
    counts = np.bincount(predicted.ravel(), minlength=len(names)).tolist()
    for name, count in zip(names[1:], counts[1:], strict=True):
        yield f"pixels_{name}", count
        if scan.spacing:
            yield f"mm{len(scan.size)}_{name}", round(count * math.prod(scan.spacing), 3)


def _mask_names(images: ImageColumn) -> list[str]:
    """Name each image's mask after its file, with enough of its folders to tell files apart."""
    paths = [images.path_of(index) for index in range(len(images))]
    folders = [
        [part for part in path.parts[1:-1] if part != ".."] if path else [] for path in paths
    ]
    for depth in range(max(map(len, folders)) + 1):
        names = [
            "/".join([*own[max(0, len(own) - depth) :], images.name_of(index)])
            for index, own in enumerate(folders)
        ]
        # Some file systems ignore case.
        if len({name.casefold() for name in names}) == len(names):
            return names
    return [f"{images.name_of(index)}-row{row}" for index, row in enumerate(images.rows.numbers)]
