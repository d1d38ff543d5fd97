"""The base class of all settings, and the constrained types of their fields."""

import inspect
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Whole = Annotated[int, BeforeValidator(_refuse_booleans), Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(ge=1)]
NonNegative = Annotated[float, BeforeValidator(_refuse_booleans), Field(ge=0)]
Positive = Annotated[NonNegative, Field(gt=0)]
Share = Annotated[NonNegative, Field(lt=1)]
"""A fraction from 0 up to, but not including, 1."""
OneOrMore = Annotated[list[T], BeforeValidator(_as_list)]
"""A list, of which a single item may be written without brackets."""


class Settings(BaseModel):
    """Frozen, keyword-only settings that refuse unknown keys.

    The docstring under a field describes it to users. A validator reports a bad combination by
    raising `ValueError` with a sentence that names the fix.
    """

    # `use_attribute_docstrings` stays off: it parses the source of each class, which is slow.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in (base for base in cls.__mro__[1:] if issubclass(base, Settings)):
            for name in inspect.get_annotations(cls):
                if inspect.isfunction(vars(base).get(name)):
                    raise TypeError(
                        f"{cls.__name__}.{name} would hide a method of {base.__name__}. Rename it."
                    )
