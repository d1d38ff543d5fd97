#!/bin/bash
# Flower deployment over loopback: a SuperLink and four SuperNodes, no TLS.
# Run it under measure.py, which ends the processes that it leaves.
# Usage: flower_deploy.sh VENV
set -eu
PATH="$(realpath "$1")/bin:$PATH"
HOME=$(mktemp -d)
export HOME FLWR_HOME="$HOME/.flwr" OMP_NUM_THREADS=1
trap 'rm -rf "$HOME"' EXIT
mkdir "$FLWR_HOME"
printf '[superlink]\ndefault = "lo"\n[superlink.lo]\naddress = "127.0.0.1:8000"\ninsecure = true\n' \
    > "$FLWR_HOME/config.toml"
app="$(dirname "$0")/flower_big"

flower-superlink --insecure --disable-runtime-dependency-installation &
until curl -sf http://127.0.0.1:8000/health > /dev/null; do sleep 0.2; done
for i in 0 1 2 3; do
    FLWR_HOME="$HOME/node$i" flower-supernode --insecure --superlink 127.0.0.1:8000 \
        --port $((9094 + i)) --node-config "partition-id=$i" &
done
flwr run "$app" --stream
