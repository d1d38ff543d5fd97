"""Chain and split conversation trees: the time and memory as rows grow, and a check for leaks.

python benchmarks/text_trees.py ROWS        # made-up trees, one of them a tenth of the rows deep
python benchmarks/text_trees.py FILE.jsonl  # OpenAssistant (oasst1, Apache-2.0, Köpf et al. 2023)
"""

import resource
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from potluck.data.rows import Rows
from potluck.data.settings import DataSettings
from potluck.engine.sites.splits import drop_unlabelled, make_site, read_source, split_rows
from potluck.tasks.text.chat import Chat

SEEDS = 200


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def scale(count: int) -> None:
    rng, keys = np.random.default_rng(0), np.arange(count)
    roots = (keys == 0) | ((keys >= count // 10) & (rng.random(count) < 0.1))
    ids = pa.array(keys).cast(pa.string())
    parents = pa.array(keys - 1, mask=roots).cast(pa.string())
    table = pa.table({"id": ids, "parent": parents, "q": ids, "a": ids})
    rows = Rows(table.take(rng.permutation(count)), "trees", keys + 1)
    task = Chat(prompt="q", answer="a", id="id", parent="parent")
    before, started = peak_megabytes(), time.process_time()
    make_site(rows, task, DataSettings(), 0, "site")
    seconds, grown = time.process_time() - started, peak_megabytes() - before
    print(f"{count:,} rows: {seconds:.2f} s of CPU, {grown:.0f} MB more at the peak")


def leaks(path: str) -> None:
    task = Chat(role="role", text="text", id="message_id", parent="parent_id")
    data = DataSettings(root=Path())
    rows, _ = drop_unlabelled(read_source(path, data, task.task_traits()), task, data)
    shared = 0
    for seed in range(SEEDS):
        sides = split_rows(rows, task, data, seed, "site").values()
        train, held = (set(side.column("message_tree_id").to_pylist()) for side in sides)
        shared += len(train & held)
    print(f"{shared} trees on both sides, over {SEEDS} seeds")


if __name__ == "__main__":
    scale(int(sys.argv[1])) if sys.argv[1].isdecimal() else leaks(sys.argv[1])
