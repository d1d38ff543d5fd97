"""How to run each simulator on a workload, and read its times."""

import json
import re
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from measure import measure

HERE = Path(__file__).resolve().parent
SCRIPTS = HERE / "peers"

# What a user of PyTorch can do by hand to speed up convolutions.
HAND_TUNING = {
    "CHANNELS_LAST": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
}
NO_EXTENSION = {"POTLUCK_KERNELS": "off"}


@dataclass
class Result:
    rounds: list[float]
    whole: float
    memory: list[float]
    accuracy: float | None


@dataclass
class Contestants:
    data: Path
    environments: Path

    def potluck(self, workload, *changes, environment=None):
        if workload == "w4":  # a relative path would start at the data
            changes = (f"model.name={SCRIPTS / 'task.py'}:WiderCNN", *changes)
        with tempfile.TemporaryDirectory(dir=self.environments) as out:  # on a real disk
            recipe = HERE / "recipes" / f"{workload}.toml"
            settings = [f"--set={change}" for change in (f"data.root={self.data}", *changes)]
            command = [sys.executable, "-m", "potluck", "run", recipe, "--out", out, *settings]
            run = measure(command, environment)
            summary = json.loads(Path(out, "summary.json").read_text())
        accuracy = summary["metrics"]["accuracy"]
        return Result(summary["round_seconds"], run.seconds, run.memory, accuracy)

    def pfl(self, workload, environment=None):
        python = self.environments / "pfl" / "bin" / "python"
        return self._marked([SCRIPTS / "pfl_two_workers.sh", python], workload, environment)

    def flower(self, workload):
        return self._marked([SCRIPTS / "flower_sim.sh", self.environments / "flower"], workload)

    def script(self, name, workload, threads=None):
        environment = {"OMP_NUM_THREADS": str(threads)} if threads else None
        return self._marked([sys.executable, SCRIPTS / name], workload, environment)

    def _marked(self, command, workload, environment=None):
        run = measure([*command, self.data, workload], environment)
        stamps = sorted(set(map(float, re.findall(r"MARK round ([\d.]+)", run.output))))
        if len(stamps) < 4:
            raise SystemExit(f"{command} finished too few rounds:\n{run.output[-4000:]}")
        accuracy = re.search(r"MARK accuracy [\d.]+ ([\d.]+)", run.output)
        rounds = [end - start for start, end in pairwise(stamps)]
        return Result(rounds, run.seconds, run.memory, accuracy and float(accuracy[1]))

    def of(self, workload):
        """By name. The others are compared with the first."""
        if workload == "population":
            return {
                f"{sites:,} sites": lambda sites=sites: self.potluck(
                    "w1", "rounds=500", f"data.partition={{sites = {sites}, rows = 60}}"
                )
                for sites in (10_000, 100_000)
            }
        slower = {
            "Flower": lambda: self.flower(workload),
            "plain loop": lambda: self.script("plain.py", workload),
        }
        convolutions = {
            "pfl, tuned by hand": lambda: self.pfl(workload, HAND_TUNING),
            "Potluck, no extension": lambda: self.potluck(workload, environment=NO_EXTENSION),
        }
        own = {
            "w1": {
                **slower,
                "Potluck, cohort path off": lambda: self.potluck("w1", "cohort_path=false"),
                "one pass, 1 thread": lambda: self.script("one_pass.py", "w1", threads=1),
                "one pass, 2 threads": lambda: self.script("one_pass.py", "w1", threads=2),
            },
            "w2": convolutions | slower,
            "w4": convolutions,
        }
        return {
            "Potluck": lambda: self.potluck(workload),
            "pfl": lambda: self.pfl(workload),
            **own[workload],
        }
