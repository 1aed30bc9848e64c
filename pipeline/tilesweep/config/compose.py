"""Composing configs with Hydra, without touching the global instance that another application may own."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig

from tilesweep.config import schema
from tilesweep.config.arguments import mend
from tilesweep.config.messages import short_errors
from tilesweep.errors import InputError
from tilesweep.spec import target

# Hydra composes every job before it starts the first, at about 0.1 s each.
MAX_JOBS = 5000
_PRESET_GROUPS = (
    "problem",
    "op",
    "kernel",
    "tiling",
    "decisions",
    "schedule",
    "experiment",
    "launcher",
    "graph",
)


class _FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `tilesweep --help`")


def hydra_parser(*more: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Hydra's flags and a command's own. `parse_intermixed_args` takes them in any position."""
    return _FlagParser(prog="tilesweep", parents=[get_args_parser(), *more], add_help=False)


class _WithoutTargetGroup(ConfigRepository):
    """`target` is a plain key, also where a folder of that name holds a user's devices."""

    def group_exists(self, config_path: str) -> bool:
        return config_path != target.GROUP and super().group_exists(config_path)


class _Loader(ConfigLoaderImpl):
    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *rest: Any, **more: Any
    ) -> DictConfig:
        """Hydra leaves a swept group at its default, which has none of the keys of a given op or kernel."""
        swept = [x for x in overrides if run_mode is RunMode.MULTIRUN and x.startswith(("op=", "kernel="))]
        first = {
            each.input_line: f"{each.key_or_group}={next(each.sweep_string_iterator(), 'null')}"
            for each in OverridesParser.create(self).parse_overrides(swept)
            if each.is_sweep_override() and any(x.startswith(f"{each.key_or_group}.") for x in overrides)
        }
        config = super().load_configuration(
            config_name, [first.get(x, x) for x in overrides], run_mode, *rest, **more
        )
        for line, stand_in in first.items():
            config.hydra.overrides.task[config.hydra.overrides.task.index(stand_in)] = line
        return config


class Composer:
    def __init__(
        self, overrides: Sequence[str], config_dir: str | None = None, config_name: str | None = None
    ) -> None:
        if not isinstance(version.getbase(), type(version.__compat_version__)):
            version.setbase("1.3")
        setup_globals()
        schema.register(Path(config_dir).expanduser() if config_dir else None)
        search_path = create_config_search_path("pkg://tilesweep.conf")
        if config_dir is not None:
            folder = Path(config_dir).expanduser().resolve()
            if not folder.is_dir():
                raise InputError(f"--config-dir {config_dir} is not a folder")
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
        self.loader = _Loader(search_path)
        self.loader.repository = _WithoutTargetGroup(search_path)
        self.config_name = config_name or "config"
        self.overrides = [self._with_preset_names(mend(override)) for override in overrides]
        self.arguments = self.overrides, config_dir, self.config_name  # that make its like

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> "Composer":
        flags = hydra_parser().parse_intermixed_args(arguments)
        return cls(flags.overrides, flags.config_dir or flags.config_path, flags.config_name)

    def compose(self, overrides: Sequence[str] | None = None, mode: RunMode = RunMode.RUN) -> DictConfig:
        """With its `hydra` node. In MULTIRUN mode, swept keys keep their defaults."""
        chosen = self.overrides if overrides is None else overrides
        with short_errors():
            return self.loader.load_configuration(
                self.config_name, ["hydra.job.name=tilesweep", *chosen], mode
            )

    def expand(self, master: DictConfig | None = None) -> list[list[str]]:
        """The overrides of each job of the sweep, an experiment's own included."""
        swept = self._swept(master or self.compose(mode=RunMode.MULTIRUN))
        with short_errors():
            return BasicSweeper.split_arguments(swept, None)[0]

    def hydra(self) -> Any:
        return Hydra("tilesweep", self.loader)

    def _swept(self, master: DictConfig) -> list[Override]:
        params = master.hydra.sweeper.get("params") or {}
        lines = [*(f"{key}={value}" for key, value in params.items()), *self.overrides]
        with short_errors():
            parsed = OverridesParser.create(self.loader).parse_overrides(lines)
        last = {override.get_key_element(): override for override in parsed}
        jobs = math.prod(_length(override) for override in last.values())
        if not 0 < jobs <= MAX_JOBS:
            raise InputError(f"this sweep has {jobs} configs; a sweep takes from 1 to {MAX_JOBS}")
        return parsed

    def _with_preset_names(self, override: str) -> str:
        """`kernel=MMA` means the option that is spelt `mma`, and null is `auto`, as for any setting."""
        key, _, value = override.partition("=")
        group = key.lstrip("+")
        if group not in _PRESET_GROUPS or (value == value.lower() and "null" not in value):
            return override
        options = self.loader.get_group_options(group)

        def spelt(name: str) -> str:
            usual = "auto" if name.lower() == "null" else name.lower()
            return usual if name not in options and usual in options else name

        return f"{key}={','.join(map(spelt, value.split(',')))}"


def _length(override: Override) -> int:
    if not override.is_sweep_override() or not override.is_discrete_sweep():
        return 1
    sweep = override.value()
    if isinstance(sweep, RangeSweep):  # counted, since a huge range must not be walked
        assert sweep.start is not None and sweep.stop is not None
        if not sweep.step:
            raise InputError(f"{override.input_line} has a step of 0")
        return max(math.ceil((sweep.stop - sweep.start) / sweep.step), 0)
    return sum(1 for _ in override.sweep_string_iterator())
