#!/usr/bin/env bash
# The Python for Windows that `make test-wine` installs. It takes Python's arguments.
set -euo pipefail
home=$(cd "$(dirname "$0")/../.." && pwd)/.venv-wine

export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEPATH=Z:$home/python/Library/bin
# No .NET, browser or debugger. numpy 2 aborts on Wine's own C runtime, so it gets Microsoft's.
export WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe=d;ucrtbase=n"
[ -d "$WINEPREFIX" ] || WINEDLLOVERRIDES="mscoree=;mshtml=" wine winecfg -v win10 >/dev/null 2>&1
# Python does not start there unless its standard streams are pipes or the null device.
exec wine "$home/python/python.exe" "$@" </dev/null > >(cat) 2>&1
