"""Read a folder of images beside a folder of their masks, as the Decathlon's tasks have them."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product, takewhile
from pathlib import Path

import pyarrow as pa

from potluck.core.errors import InputError, abbreviate
from potluck.core.run_warnings import warn
from potluck.data.imaging.paths import image_cells, image_stem
from potluck.data.readers import image_files
from potluck.data.readers.image_files import FoundImage
from potluck.data.readers.source import ResolvedSource
from potluck.data.rows import Rows

_IMAGE_FOLDERS = ("imagestr", "images", "image", "imgs", "img", "jpegimages", "scans", "volumes")
_MASK_FOLDERS = (
    *("labelstr", "masks", "mask", "labels", "label", "annotations"),
    *("segmentations", "segmentationclass", "ground_truth", "groundtruth", "gt"),
)
_DECATHLON_PARTS = {"train": ("imagestr", "labelstr"), "test": ("imagests", "labelsts")}
DESCRIPTION_FILE = "dataset.json"

Words = tuple[str, ...]


def has_mask_layout(source: ResolvedSource) -> bool:
    """Return whether a folder has a subfolder of images beside one of masks."""
    return all(_first_with_images(names, source) for names in (_IMAGE_FOLDERS, _MASK_FOLDERS))


def _first_with_images(names: Sequence[str], source: ResolvedSource) -> Path | None:
    """Return the first subfolder of one of these names that holds images, and not text, say."""
    folders = _subfolders(source.path)
    candidates = (folders[name] for name in names if name in folders)
    return next((path for path in candidates if image_files.holds_images(path, source)), None)


def read(source: ResolvedSource) -> Rows:
    image_folder, mask_folder = _choose_folders(source)
    images = image_files.require_images(image_folder, source)
    columns = {"image": image_cells(image.path for image in images)}
    if mask_folder:
        masks = image_files.require_images(mask_folder, source)
        columns["mask"] = image_cells(_pair(images, image_folder, masks, mask_folder, source))
    columns |= image_files.describing_columns(images, image_folder, source)
    return source.to_rows(pa.table(columns))


def read_column_names(source: ResolvedSource) -> list[str]:
    return list(read(source).table.column_names)


def class_names(rows: Rows) -> dict[int, str] | None:
    """Return the name of each mask value, if a dataset.json beside the images lists them."""
    path = rows.folder and rows.folder / DESCRIPTION_FILE
    if not (path and path.is_file()):
        return None
    try:
        description = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}. Mend it, or remove it.") from error
    labels = description.get("labels") if isinstance(description, dict) else None
    if not isinstance(labels, dict):
        return None
    if all(map(str.isdecimal, labels)):  # the Decathlon's way round
        return {int(value): str(name) for value, name in labels.items()}
    if all(str(value).isdecimal() for value in labels.values()):  # nnU-Net's way round
        return {int(value): name for name, value in labels.items()}
    return None


def _subfolders(folder: Path) -> dict[str, Path]:
    entries = image_files.visible_entries(folder)
    return {path.name.lower(): path for path in entries if path.is_dir()}


def _choose_folders(source: ResolvedSource) -> tuple[Path, Path | None]:
    """Return the folder of the images and that of their masks, for the split after `#`."""
    folders = _subfolders(source.path)
    if "imagestr" in folders and "labelstr" in folders:
        parts = [part for part, names in _DECATHLON_PARTS.items() if names[0] in folders]
        of_images, of_masks = _DECATHLON_PARTS[source.choose_part("split", parts, ["train"])]
        return folders[of_images], folders.get(of_masks)
    images, masks = (_first_with_images(names, source) for names in (_IMAGE_FOLDERS, _MASK_FOLDERS))
    assert images and masks
    inner = [path.name for path in _subfolders(images).values()]
    if source.part or image_files.are_split_names(inner):
        split = source.choose_part("split", inner, inner)
        return images / split, _subfolders(masks).get(split.lower())
    return images, masks


def _pair(
    images: Sequence[FoundImage],
    image_folder: Path,
    masks: Sequence[FoundImage],
    mask_folder: Path,
    source: ResolvedSource,
) -> list[Path | None]:
    """Return each image's mask or None, and warn of masks that belong to no image."""
    image_names = [_words(image.path, image_folder) for image in images]
    mask_names = [_words(mask.path, mask_folder) for mask in masks]
    # The first of the best pairings is the one that leaves out the fewest words.
    pairing = max(_pairings(image_names, mask_names), key=lambda found: sum(map(bool, found)))
    if not any(pairing):
        raise InputError(
            f"No image in {source.origin} has a mask of its name: there is {images[0].path.name}, "
            f"but a mask is called {masks[0].path.name}. Give each mask its image's name, or list "
            "the pairs in a table."
        )
    paired: dict[int, Path] = {}
    for image, own in zip(images, pairing, strict=True):
        if len(own) > 1:
            names = abbreviate([masks[at].path.name for at in own])
            raise InputError(
                f"{image.path} has several masks: {names}. Keep one, or list the pairs in a table."
            )
        if own and paired.setdefault(own[0], image.path) != image.path:
            raise InputError(
                f"The mask {masks[own[0]].path} fits both {paired[own[0]].name} and "
                f"{image.path.name}. Keep one, or list the pairs in a table."
            )
    if unused := [mask.path.name for at, mask in enumerate(masks) if at not in paired]:
        warn(
            f"{len(unused)} masks in {source.origin} have no image: {abbreviate(unused)}.",
            redacted="Some masks have no image.",
        )
    return [masks[own[0]].path if own else None for own in pairing]


def _words(path: Path, folder: Path) -> Words:
    """Split an image's path within a folder into lower-case words, without its suffix."""
    name = os.path.join(*path.parts[len(folder.parts) : -1], image_stem(path))  # noqa: PTH118
    if folder.name.lower() in ("imagestr", "imagests"):
        name = name.removesuffix("_0000")  # nnU-Net's first channel
    return tuple(re.findall(r"[^\W_]+", name.casefold()))


def _pairings(images: Sequence[Words], masks: Sequence[Words]) -> Iterator[list[list[int]]]:
    """Yield ways to pair names. Each lists, for every image, the positions of its masks."""
    for image_keys, mask_keys in product(_shortenings(images), _shortenings(masks)):
        by_key = defaultdict(list)
        for at, key in enumerate(mask_keys):
            by_key[key].append(at)
        yield [by_key.get(key, []) for key in image_keys]
    # Masks may add endings that differ, such as the name of whoever drew each.
    by_key, known = defaultdict(list), set(images)
    for at, name in enumerate(masks):
        starts = (name[:end] for end in range(len(name), 0, -1))
        start = next(filter(known.__contains__, starts), None)
        if start and not "".join(name[len(start) :]).isdecimal():
            by_key[start].append(at)
    yield [by_key.get(name, []) for name in images]


def _shortenings(names: Sequence[Words]) -> list[list[Words]]:
    """Return the names as they are, and without words that all of them start or end with.

    Numbers stay, since a folder's only name shares all of its words with itself.
    """

    def count_shared(ends: Sequence[Words]) -> int:
        columns = zip(*ends, strict=False)
        shared = takewhile(lambda own: len(set(own)) == 1 and not own[0].isdecimal(), columns)
        return min(len(list(shared)), 3)

    first, last = count_shared(names), count_shared([name[::-1] for name in names])
    shortest = min(map(len, names))
    return [
        [name[start : len(name) - end] for name in names]
        for start, end in product(range(first + 1), range(last + 1))
        if start + end < max(shortest, 1)
    ]
