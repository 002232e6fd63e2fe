#!/usr/bin/env bash
# Run a command that starts Ray so that it reaches nothing but loopback and leaves nothing behind.
#
#     [ISOLATED_TIMEOUT=SECONDS] tests/heavy/isolated.sh COMMAND...
#
# Ray binds wildcard addresses and asks cloud metadata services where it is, and RLinf joins any
# cluster that it finds. The command still has to start Ray with no dashboard, on 127.0.0.1.
# STEPWIRE_ISOLATED=1 tells a test that it is inside. Needs Linux, util-linux and iproute2.
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "usage: $0 COMMAND..." >&2
    exit 2
fi

# The process namespace ends every process of Ray's when the command ends.
unshare=(unshare --net --pid --fork --kill-child --mount-proc)
[ "$(id -u)" -eq 0 ] || unshare+=(--map-root-user)
PATH="$PATH:/usr/sbin:/sbin"
if ! "${unshare[@]}" ip link set lo up; then
    echo "$0: cannot make a network namespace, so nothing was run." \
        "Install iproute2, and run as root or allow unprivileged user namespaces." >&2
    exit 1
fi

# Not under $TMPDIR: Ray's sockets go here, and their paths are limited to 107 bytes.
private=$(mktemp -d /tmp/ray.XXXXXX)
trap 'rm -rf "$private"' EXIT
# Ray asks no metadata service when this file exists.
echo '{}' > "$private/ray_bootstrap_config.yaml"

# On a busy machine Ray's workers, which run at a low priority, starve or register too late.
export RAY_raylet_start_wait_time_s=300 RAY_worker_register_timeout_seconds=300 RAY_worker_niceness=0
# Dozens of processes import Ray, and it aborts if its agent needs more than 15 s to do so.
unset PYTHONDONTWRITEBYTECODE

env -u RAY_ADDRESS HOME="$private" RAY_TMPDIR="$private" STEPWIRE_ISOLATED=1 \
    RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 GLOO_SOCKET_IFNAME=lo \
    timeout --foreground --verbose --signal KILL "${ISOLATED_TIMEOUT:-3600}" \
    "${unshare[@]}" bash -c 'ip link set lo up && "$@"; exit' isolated "$@"
