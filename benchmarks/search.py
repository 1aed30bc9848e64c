"""Replays exhaustively measured Kernel Tuner cache files through `tilesweep.tuning.minimize`.

The score is the best time found over the true optimum: the median over seeds, then the geometric mean over
files. Exits 1 if it misses the target.
"""

import argparse
import gzip
import json
import math
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilesweep.errors import InputError
from tilesweep.tuning import minimize
from tilesweep.tuning.features import frozen

TARGET = 1.05


@dataclass(frozen=True)
class Space:
    name: str
    candidates: list[dict[str, Any]]
    times: dict[object, float]  # of the candidates that ran

    @classmethod
    def load(cls, path: Path) -> "Space":
        try:
            content = path.read_bytes()
            data = json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)
            entries = list(data["cache"].values())
            candidates = [{key: entry[key] for key in data["tune_params_keys"]} for entry in entries]
        except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is not a Kernel Tuner cache ({type(error).__name__}: {error})"
            ) from None
        times: dict[object, float] = {
            frozen(candidate): entry["time"]
            for candidate, entry in zip(candidates, entries, strict=True)
            if isinstance(entry.get("time"), int | float) and 0 < entry["time"] < math.inf
        }
        if not times:
            raise InputError(f"{path} has no config with a time")
        return cls(path.name.split(".json")[0], candidates, times)

    def time(self, candidate: dict[str, Any]) -> float | None:
        return self.times.get(frozen(candidate))

    def score(self, strategy: str, budget: int, seed: int) -> float:
        best = minimize(self.candidates, self.time, budget, seed, strategy)
        return math.inf if best is None else self.times[frozen(best)] / min(self.times.values())


def replay(folder: Path, budget: int, seeds: range) -> bool:
    paths = sorted([*folder.glob("*.json"), *folder.glob("*.json.gz")])
    if not paths:
        raise InputError(f"{folder} holds no .json or .json.gz file")
    print(f"Best found over the optimum after {budget} evaluations; median of {len(seeds)} seeds")
    print(
        f"{'space':<28}{'configs':>8}{'failed':>8}{'random':>8}{'model':>8}{'worst':>8}{'CPU s a search':>16}"
    )
    medians = []
    for space in map(Space.load, paths):
        chance = statistics.median(space.score("random", budget, seed) for seed in seeds)
        start = time.process_time()
        scores = [space.score("model", budget, seed) for seed in seeds]
        seconds = (time.process_time() - start) / len(seeds)
        medians.append((chance, statistics.median(scores)))
        print(
            f"{space.name:<28}{len(space.candidates):>8}{len(space.candidates) - len(space.times):>8}"
            f"{chance:>8.3f}{medians[-1][1]:>8.3f}{max(scores):>8.3f}{seconds:>16.2f}",
            flush=True,
        )
    chance, model = map(statistics.geometric_mean, zip(*medians, strict=True))
    print(f"{'geometric mean':<44}{chance:>8.3f}{model:>8.3f}")
    print(f"target {TARGET}: {'met' if model <= TARGET else 'MISSED'}")
    return model <= TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="holds the caches, as .json or .json.gz")
    parser.add_argument("--budget", type=int, default=100, help="evaluations in one search")
    parser.add_argument("--seeds", type=int, default=15, help="searches of each space")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    try:
        return 0 if replay(arguments.folder, arguments.budget, seeds) else 1
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
