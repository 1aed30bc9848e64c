"""The timing gate under real noise, on the host. Run it on an idle machine.

    python benchmarks/gate.py [--repeats 20]

`tilesweep check` writes a baseline, then checks the same config in fresh processes, none of which may fail.
Then the kernel is slowed by 10% with a busy wait after each block, and each check must exit 1.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tilesweep.registry.host.cpu import this_cpu

ROOT = Path(__file__).parents[1]
CONFIG = ["kernel=host_gemm", "problem.m=256", "problem.n=256", "problem.k=256", "schedule.threads=1"]
_SLOWED_REPEATS = 5
_ENTRY = "void tilesweep_multiply(const Arguments* x, i64 block, i64 thread) {"
_SLOWED_ENTRY = f"""\
#include <time.h>
static void own_work(const Arguments* x, i64 block, i64 thread);
static i64 clock_ns(void) {{
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}}
{_ENTRY}
  const i64 start = clock_ns();
  own_work(x, block, thread);
  for (const i64 end = start + (clock_ns() - start) * 11 / 10; clock_ns() < end;) {{}}
}}
static void own_work(const Arguments* x, i64 block, i64 thread) {{"""


def copy_of_the_package(folder: Path) -> Path:
    """Laid out as a wheel installs it. Gives the source file to slow down."""
    package = folder / "tilesweep"
    shutil.copytree(ROOT / "pipeline" / "tilesweep", package)
    for name in ("kernels", "conf"):
        shutil.copytree(ROOT / name, package / name)
    return package / "kernels" / "host" / "walk.h"


def check(folder: Path, *flags: str) -> tuple[int, float]:
    """Its exit status, and the first time that it measured."""
    shutil.rmtree(folder / "outputs", ignore_errors=True)
    command = [sys.executable, "-m", "tilesweep", "check", "--baseline", "baseline.json", *flags]
    done = subprocess.run(
        [*command, *CONFIG, "tracking.enabled=false"], cwd=folder, capture_output=True, text=True, check=False
    )
    if done.returncode > 1 or (done.returncode == 1 and "slower" not in done.stdout):
        sys.exit(done.stdout + done.stderr)
    (result,) = folder.glob("outputs/**/result.json")
    return done.returncode, json.loads(result.read_text())["metrics"]["measured.time_us"]


def series(label: str, folder: Path, count: int, wanted: int) -> bool:
    statuses, times = zip(*(check(folder) for _ in range(count)), strict=True)
    spread = f"{min(times):.0f} to {max(times):.0f} us, median {statistics.median(times):.0f}"
    print(f"{label}: {statuses.count(wanted)} of {count} checks exit {wanted}; {spread}", flush=True)
    return set(statuses) == {wanted}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=20)
    repeats = parser.parse_args().repeats
    print(f"{this_cpu().model}; load average {os.getloadavg()[0]:.2f}; {' '.join(CONFIG)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = copy_of_the_package(folder)
        check(folder, "--update")
        quiet = series("Unchanged", folder, repeats, wanted=0)
        text = source.read_text()
        assert text.count(_ENTRY) == 1
        source.write_text(text.replace(_ENTRY, _SLOWED_ENTRY))
        caught = series("10% slower", folder, _SLOWED_REPEATS, wanted=1)
    return int(not (quiet and caught))


if __name__ == "__main__":
    sys.exit(main())
