#!/usr/bin/env bash
# The Python for Windows that `make test-wine` installs. It takes Python's arguments.
set -euo pipefail
home=$(cd "$(dirname "$0")/../.." && pwd)/.venv-wine

export WINEPREFIX=$home/prefix WINEDEBUG=-all
export WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe=d" # no .NET, browser or debugger
# Wine's own processes start first. They must not hold the caller's pipes, or get the runtime below.
{
    [ -d "$WINEPREFIX" ] || wine winecfg -v win10
    wineserver -p10 || true # it fails if one is running
    wine cmd /c exit
} </dev/null &>/dev/null

# numpy 2 aborts on Wine's own C runtime, so it gets Microsoft's.
export WINEPATH=Z:$home/python/Library/bin WINEDLLOVERRIDES="$WINEDLLOVERRIDES;ucrtbase=n"
# Python does not start there unless its standard streams are pipes or the null device.
exec wine "$home/python/python.exe" "$@" </dev/null > >(cat) 2>&1
