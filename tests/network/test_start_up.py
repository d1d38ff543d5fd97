"""Commands that do not compute never load PyTorch."""

import json
import subprocess
import sys

IN_TURN = """
import json, sys
from potluck.__main__ import start
for command in json.loads(sys.argv[1]):
    sys.argv = ["potluck", *command]
    try:
        start()
    except SystemExit as end:
        assert not end.code, command
    assert "torch" not in sys.modules, command
print("all done")
"""


def test_managing_a_federation_and_reading_results_need_no_pytorch(fed, tmp_path):
    for site in ("north", "south"):
        fed.site(site)
    fed.wait(run := fed.submit(rounds=1))
    (fed.folder / "own.py").write_text("from potluck.strategies import FedAvg")
    waiting = fed.submit(strategy={"name": "own.py:FedAvg"})
    digest = fed.store.runs.get(waiting).order.code
    data = f"--data=clinic={fed.folder / 'north.csv'}"
    key = "0123" * 8
    by_place = {
        ("--home", fed.folder / "sam"): [
            *("whoami", "datasets", "status", f"status {run}", f"pull {run} --out pulled"),
            f"cancel {waiting}",
        ],
        ("--home", fed.folder / "west"): [
            f"join {fed.invite('west')} {data} --no-start",
            *(f"site add {data} --drop dose", "site allow sam", "site demand --secure"),
            *(f"site pin north {key}", "site pins", "site unpin north", "site pending"),
            *("site doctor", "site sent", "site withdraw", "site remove clinic", "replace-key"),
        ],
        ("--store", fed.store.path): [
            *("invite east", f"approve {waiting} --code {digest}", "audit", "retention"),
            *("backup backup.zip", "revoke west"),
        ],
        (): ["--help", "--version", "examples", "report pulled", "restore backup.zip --store new"],
    }
    commands = [
        [*line.split(), *map(str, place)] for place, lines in by_place.items() for line in lines
    ]
    finished = subprocess.run(
        [sys.executable, "-c", IN_TURN, json.dumps(commands)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert finished.stdout.endswith("all done\n"), finished.stderr
