"""Run each job of FOLDER/jobs.json on nodes that cannot see FOLDER, and note how it ended.

Usage, inside benchmarks/isolated.sh and with a scratch HOME: driver.py FOLDER
"""

import json
import secrets
import socket
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import potluck


def start_nodes(hidden):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    # Without this file Ray asks cloud metadata addresses, even with usage statistics off.
    (Path.home() / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    (Path.home() / ".ray").mkdir()
    (Path.home() / ".ray" / "auth_token").write_text(secrets.token_hex())
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
    command = [*hide, sys.executable, Path(__file__).with_name("nodes.py")]
    return Popen(command, stdin=PIPE, stdout=PIPE, text=True)


def run(job, address):
    deaths = list(map(Path, job.pop("deaths")))
    for death in deaths:
        death.touch()
    try:
        potluck.run(**job, ray=address)
        error = None
    except potluck.RunError as failure:
        error = str(failure)
    return {"error": error, "deaths_left": sum(death.exists() for death in deaths)}


folder = Path(sys.argv[1])
nodes = start_nodes(folder)
address = nodes.stdout.readline().strip()
for job in json.loads((folder / "jobs.json").read_text()):
    Path(job["out"]).with_suffix(".json").write_text(json.dumps(run(job, address)))
