"""The typed config. Names of enum values are strings here, so that any letter case can be read."""

from dataclasses import asdict, dataclass, field, make_dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from tilesweep.ops.catalog import builtin_ops
from tilesweep.ops.matmul import Problem
from tilesweep.registry.catalog import kernel_names
from tilesweep.spec.overrides import flatten, nested
from tilesweep.spec.settings import KINDS


@dataclass
class ProblemConfig:
    m: int = 4096
    n: int = 4096
    k: int = 4096
    batch: int = 1
    dtype: str | None = None  # that of a dense tensor from a file, else f16
    out_dtype: str | None = None  # dtype, or i32 for i8
    weights: str | None = None  # that of a tensor from a file, else dense
    group_size: int | None = None  # for int4_group: that of a tensor from a file, else 128
    groups: Any = None  # the rows of each expert; m is their sum
    b_layout: str = "nk"
    epilogue: Any = field(default_factory=list)
    file: str | None = None
    tensor: str | None = None


def _group(name: str, kinds: dict[str, Any]) -> Any:
    """The dataclass of a group of settings, each null by default."""
    members: list[Any] = []
    for key, kind in kinds.items():
        if isinstance(kind, dict):
            inner = _group(name + key.title().replace("_", ""), kind)
            members.append((key, inner, field(default_factory=inner)))
        else:
            members.append((key, (kind if kind in (int, bool) else str) | None, None))
    group = make_dataclass(f"{name}Config", members)
    group.__module__, globals()[group.__name__] = __name__, group  # launchers pickle it by name
    return group


@dataclass
class ValidateConfig:
    shapes: Any = field(default_factory=list)
    full: bool = False
    seed: int = 0
    timeout: float | None = None
    strict: bool = False


@dataclass
class BenchmarkConfig:
    cache: str = "cold"
    noise: float = 0.005
    seconds: float = 2.0
    baseline: bool = True
    peers: list[str] = field(default_factory=list)


@dataclass
class TrackingConfig:
    enabled: bool = True
    uri: str | None = None
    experiment: str = "tilesweep"


@dataclass
class TuneConfig:
    """All null by default, so that another command can tell that one was set, and refuse it."""

    budget: int | None = None
    seconds: float | None = None
    strategy: str | None = None
    space: Any = None  # values to try, by nested or dotted key
    hold: Any = None  # keys that keep their starting values
    seed: int | None = None
    finalists: int | None = None
    shortlist: str | None = None
    remember: bool | None = None


_Settings = _group("Settings", nested(KINDS))


@dataclass
class _Subject:
    problem: ProblemConfig = field(default_factory=ProblemConfig)
    op: Any = None  # any other than the matmul under `problem`
    kernel: Any = None  # {name: ...}; a custom kernel has more keys


@dataclass
class Config(_Settings, _Subject):  # type: ignore[misc, valid-type]
    """Its keys are those of the last base, then the settings, then these."""

    executor: str = "auto"
    target: str = "auto"
    validate: ValidateConfig = field(default_factory=ValidateConfig)
    benchmark: BenchmarkConfig = field(default_factory=BenchmarkConfig)
    output_dir: str = "outputs"
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    resume: bool = False
    tune: TuneConfig = field(default_factory=TuneConfig)  # for `tilesweep tune` alone
    graph: Any = None  # for `tilesweep graph`, and `check`


def config_keys() -> list[str]:
    return list(flatten(asdict(Config())))


def register(config_dir: Path | None = None) -> None:
    """A user's op or kernel takes the place of a built-in one of its name; Hydra would merge the two."""
    store = ConfigStore.instance()
    store.store(name="tilesweep_schema", node=Config)
    store.store(group="op", name=Problem.name, node={"name": Problem.name})
    for name, op in builtin_ops().items():
        store.store(group="op", name=name, node={**op.to_json(), "dtype": None})  # f16, or f32 on the host
    for name in kernel_names():
        store.store(group="kernel", name=name, node={"name": name})
    for group in ("op", "kernel"):
        for file in (config_dir / group).glob("*.yaml") if config_dir else ():
            store.repo[group].pop(file.name, None)
