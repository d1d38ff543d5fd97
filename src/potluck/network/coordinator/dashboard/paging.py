"""Long lists, a page at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, TypeVar
from urllib.parse import urlencode

from fastapi import Depends, Query

PAGE_SIZE = 50

T = TypeVar("T")


@dataclass
class Paging:
    page: Annotated[int, Query(ge=1, le=10**6)] = 1
    find: Annotated[str, Query(max_length=200)] = ""

    def __post_init__(self) -> None:
        self.has_more = False

    def matches(self, *texts: str) -> bool:
        return any(self.find.strip().casefold() in text.casefold() for text in texts)

    def cut(self, items: Iterable[T]) -> list[T]:
        """This page's. Later ones are never made."""
        start = (self.page - 1) * PAGE_SIZE
        found = list(islice(items, start, start + PAGE_SIZE + 1))
        self.has_more = len(found) > PAGE_SIZE
        return found[:PAGE_SIZE]

    def link(self, step: int) -> str:
        return "?" + urlencode({"page": self.page + step, "find": self.find})


Paged = Annotated[Paging, Depends()]
