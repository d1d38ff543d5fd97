"""The back end that runs every site in this process, one after another."""

from collections.abc import Callable, Iterator, Mapping

from potluck.core.steps import Reducer
from potluck.engine.calls import Answers, Call, Errand, fold_block
from potluck.engine.host import Host
from potluck.tasks.contract import Agreement


class InProcess:
    absent: tuple[str, ...] = ()

    def __init__(self, host: Host) -> None:
        self.host = host
        self.sites = list(host.sites)

    def adopt(self, agreed: Agreement) -> None:
        self.host.adopt(agreed)

    def deliver(
        self,
        call: Call,
        reducers: Mapping[str, Reducer],
        blocks: list[list[str]],
        errand: Callable[[str], Errand],
    ) -> Iterator[Answers]:
        for block in blocks:
            yield fold_block(reducers, block, lambda site: self.host.answer(call, errand(site)))
