"""Everything that needs a GPU, within 8 minutes: correctness, speed beside peers, the emulator's fidelity.

It carries on past any failure and rewrites its JSON as it goes. The exit status is 1 if a row failed, and
2 if there is no GPU; a missed speed target is reported, not a failure. docs/timing.md describes the output.
"""

import argparse
import sys
from pathlib import Path

from gpu_suite.bench import Bench, Mode, all_sections

from tilesweep.errors import TilesweepError


def main(arguments: list[str]) -> int:
    sections = {section.name: section for section in all_sections()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.json")
    parser.add_argument("--only", action="append", choices=sections, help="this section; may be repeated")
    parser.add_argument("--seconds", type=float, default=450, help="shared among the sections (default: 450)")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--short", action="store_true", help="tiny sizes, exact buffers: for compute-sanitizer"
    )
    modes.add_argument("--dry-run", action="store_true", help="tiny sizes on the emulator; measures nothing")
    options = parser.parse_args(arguments)
    mode = Mode.DRY_RUN if options.dry_run else Mode.SHORT if options.short else Mode.FULL

    try:
        bench = Bench(mode, options.out)
    except (TilesweepError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    try:
        bench.run([sections[name] for name in dict.fromkeys(options.only or sections)], options.seconds)
    finally:
        print(bench.record.table())
    return int(bench.record.failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
