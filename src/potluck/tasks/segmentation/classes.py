"""The classes of a segmentation, and the values that stand for them in the sites' masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from potluck.core.errors import CellError, InputError, abbreviate
from potluck.core.run_warnings import warn
from potluck.core.settings import Whole
from potluck.core.setup import Agreement
from potluck.data.imaging.pictures import COLOUR_FLAG

MaskValue: TypeAlias = (
    Annotated[Whole, Field(lt=2**24)] | Annotated[str, Field(pattern=r"^#[0-9a-fA-F]{6}$")]
)
"""A value in a mask as a recipe gives it: a number, or a colour such as "#ff0000"."""

BACKGROUND = "background"
IGNORED = 255
"""The class number of a pixel that is neither trained on nor scored."""
MAX_CLASSES = 200
WHITES = (255, 65535, 1)
"""The values that programs write for white in a black-and-white mask."""
SEVERAL_WHITES = "several whites"
"""The key under which a site counts the masks that hold more than one of the `WHITES`."""


def parse_value(value: int | str) -> int:
    """Return a `MaskValue` as the number that it has in a mask that has been read."""
    if isinstance(value, int):
        return value
    red, green, blue = bytes.fromhex(value[1:])
    return red if red == green == blue else COLOUR_FLAG | int(value[1:], 16)


def format_value(value: int) -> str:
    """Return a value of a mask as people write it: a number, or a colour."""
    return f"#{value - COLOUR_FLAG:06x}" if value >= COLOUR_FLAG else str(value)


@dataclass(frozen=True)
class MaskClasses:
    """The classes that a model tells apart. Class 0 is the background."""

    names: list[str]
    values: list[list[int]]
    """The mask values of each class. Predicted masks are written with the first."""
    ignored: list[int]
    """The mask values of pixels that are neither trained on nor scored."""
    other_whites: list[int]
    """The further values that may stand for the only class in a black-and-white mask."""

    @classmethod
    def stated(cls, classes: Mapping[str, Sequence[int | str]], ignored: list[int]) -> Self:
        """Return the classes that `task.classes` lists."""
        listed = {BACKGROUND: [0]} | {
            name: list(map(parse_value, values)) for name, values in classes.items()
        }
        background, *objects = listed.values()
        is_white = len(objects) == 1 and set(objects[0]) <= set(WHITES)
        taken = [*ignored, *background, *objects[0]]
        other_whites = [white for white in WHITES if is_white and white not in taken]
        return cls(list(listed), [background, *objects], ignored, other_whites)

    @classmethod
    def found(cls, counts: Mapping[str, float], ignored: list[int]) -> Self:
        """Return a class for each value in the sites' masks.

        `counts` says how many people's masks hold each value, and also has `SEVERAL_WHITES`. If
        the masks are black and white, their different spellings of white are one class.
        """
        people = {int(key): count for key, count in counts.items() if key != SEVERAL_WHITES}
        values = sorted(people.keys() - set(ignored))
        if len(values) < 2:
            raise InputError(
                "The sites' training masks have no class but the background, or too few have one "
                "for a site to name it. Check the masks, or list the classes in task.classes."
            )
        if len(values) > MAX_CLASSES:
            raise InputError(
                f"The masks have {len(values):,} different values, and a model can have "
                f"{MAX_CLASSES} classes. Check that task.mask names the masks, and that they were "
                "not smoothed when they were resized."
            )
        background, *objects = values
        if set(objects) <= set(WHITES) and not counts.get(SEVERAL_WHITES):
            commonest = max(objects, key=people.__getitem__)
            classes = {BACKGROUND: [background], str(commonest): [commonest]}
            return cls.stated(classes, ignored)
        _warn_of_odd_values({value: people[value] for value in values})
        names = [BACKGROUND, *map(format_value, objects)]
        return cls(names, [[value] for value in values], ignored, [])

    @classmethod
    def from_agreement(cls, agreed: Agreement) -> Self:
        return cls(agreed["names"], agreed["values"], agreed["ignored"], agreed["other_whites"])

    def __len__(self) -> int:
        return len(self.names)

    def numbered(self, mask: NDArray[Any], name: str) -> NDArray[np.uint8]:
        """Return a mask with class numbers in place of its values. `name` is for an error."""
        numbers = {value: n for n, values in enumerate(self.values) for value in values}
        numbers |= dict.fromkeys(self.ignored, IGNORED)
        present = np.unique(mask)
        # Beside another white, 255 is more likely a mark for pixels to skip.
        whites = {*self.values[1], *self.other_whites}.intersection(present.tolist())
        if len(whites) == 1:
            numbers |= dict.fromkeys(whites, 1)
        if unknown := [format_value(value) for value in present.tolist() if value not in numbers]:
            advice = (
                f"The classes are: {self.describe()}. Correct the mask, or add the value to "
                "task.classes or to task.ignore."
            )
            raise CellError(
                f"The mask {name} has values that are no class: {abbreviate(unknown)}. {advice}",
                redacted=f"A mask has a value that is no class. {advice}",
            )
        table = np.array([numbers[value] for value in present.tolist()], np.uint8)
        return table[np.searchsorted(present, mask)]

    def as_values(self, numbers: NDArray[np.uint8]) -> NDArray[np.int32]:
        """Return a mask of class numbers with the values that the sites' own masks have."""
        return np.array([values[0] for values in self.values], np.int32)[numbers]

    def describe(self) -> str:
        """List the classes with their values, as in "background (0), liver (1)"."""
        spelled = (" or ".join(map(format_value, own)) for own in self.values)
        parts = [
            name if name == values else f"{name} ({values})"
            for name, values in zip(self.names, spelled, strict=True)
        ]
        return abbreviate(parts, 20)


def _warn_of_odd_values(people: Mapping[int, float]) -> None:
    """Warn of values that are probably no class. `people` counts the people who have each."""
    if 255 in people and max(people.keys() - {255}) < 100:
        warn(
            "The masks have the value 255 beside small class numbers, and it is taken for a class. "
            "If it marks pixels to skip, set task.ignore = 255. If it is another spelling of a "
            "class, give that class both values in task.classes."
        )
    most = max(people.values())
    if stray := [format_value(value) for value, count in people.items() if count == 1 < most / 10]:
        warn(
            f"Each of these values is in the masks of only one person, and is taken for a class: "
            f"{abbreviate(stray)}. If that is a slip, list the true classes in task.classes, and "
            "the site will name the mask."
        )
