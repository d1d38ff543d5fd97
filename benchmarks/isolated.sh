#!/bin/sh
# Run a command in a new network namespace that has only loopback, with telemetry off.
# Ray asks cloud metadata addresses who it is, and Flower reports its use; here neither gets out.
# All that the command started ends with it.
set -eu
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
export FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 GLOO_SOCKET_IFNAME=lo
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY all_proxy
[ "$(id -u)" = 0 ] && as_root= || as_root=--map-root-user
PATH="$PATH:/usr/sbin:/sbin"
exec unshare $as_root --net --pid --kill-child --mount-proc \
    sh -c 'ip link set lo up && "$@"' sh "$@"
