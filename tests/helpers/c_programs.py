"""The programs on the C library, which `make test-clients` builds."""

from tests.helpers.support import ROOT

BUILD = ROOT / "clients/c/build"
PENDULUM = [str(ROOT / "clients/cpp/build/pendulum")]
CORRIDOR = ["env", f"LD_LIBRARY_PATH={BUILD}", "mono", str(BUILD / "Corridor.exe")]
PROBE_32 = BUILD / "32-bit/probe"
# These run under AddressSanitizer and UBSan, whose findings get an exit status of their own.
_SANITIZED = ["env", "ASAN_OPTIONS=exitcode=99", "UBSAN_OPTIONS=exitcode=99"]
CAMERA = [*_SANITIZED, str(BUILD / "sanitized/camera")]
PROBE = [*_SANITIZED, str(BUILD / "sanitized/probe")]
