"""ATC on the tiny groups, and a strategy that dies between a round's two exchanges.

Recipes name that as "atc.py:Mortal", so this file imports nothing else of the tests.
"""

import os
import signal
from pathlib import Path
from unittest.mock import patch

from potluck import RunError
from potluck.strategies.atc.strategy import ATC

PUBLIC = ["The sky is blue. A leaf is green.", "Rain falls!", "Is milk white? It is."]
"""Model-written."""
FATAL_ROUND = 4


def settings(name="atc", *, assign=None, contrast=None, **more):
    """Two rounds of Assign, and then one of Contrast without its loss and one with it.

    Without outsiders, the neighbours are the nearest half, so the loss has near and far sites.
    """
    stages = {"assign": {"max_length": 16}, "contrast": {"public": PUBLIC, "max_length": 12}}
    for stage, given in (("assign", assign), ("contrast", contrast)):
        stages[stage] = given if given is False else stages[stage] | (given or {})
    strategy = {"name": name, "outsiders": 0, **stages, **more}
    return {"rounds": 4, "device": "cpu", "evaluate": {"rounds": []}, "strategy": strategy}


def result(run):
    """All that must not depend on how a run was carried out."""
    names = "metrics.jsonl", "model/*.safetensors", "sites/*/*.safetensors", "findings/*"
    return {
        str(file.relative_to(run)): file.read_bytes() for name in names for file in run.glob(name)
    }


class Mortal(ATC):
    deaths: str
    """A folder. Each file in it, named for who ends and how, brings that about once."""

    def round(self, state, fed):
        call = fed.call

        def call_or_die(step, *arguments, **named):
            if step == self.train and self._due("coordinator-fails", fed.round):
                raise RunError("tripped")
            if step == self.train and self._due("coordinator-dies", fed.round):
                os.kill(os.getpid(), signal.SIGKILL)
            return call(step, *arguments, **named)

        with patch.object(fed, "call", call_or_die):
            return super().round(state, fed)

    def train(self, site, **sent):
        if self._due("site-dies", site.round):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().train(site, **sent)

    train.reducers = ATC.train.reducers

    def _due(self, death, round):
        if round != FATAL_ROUND:
            return False
        try:
            Path(self.deaths, death).unlink()
        except FileNotFoundError:
            return False
        return True
