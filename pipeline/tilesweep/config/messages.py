"""Hydra's and OmegaConf's errors, cut down to the cause."""

import contextlib
import re
from collections.abc import Iterator

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from tilesweep.config.schema import config_keys
from tilesweep.errors import InputError
from tilesweep.registry.catalog import all_kernels
from tilesweep.spec.names import suggestion

# A launcher's config comes with its plugin.
_EXTRAS = {
    "hydra/launcher/joblib": ("joblib", "hydra-joblib-launcher"),
    "hydra/launcher/submitit_slurm": ("slurm", "hydra-submitit-launcher"),
    "hydra/launcher/submitit_local": ("slurm", "hydra-submitit-launcher"),
}


def other_command(key: str) -> InputError:
    """For a key of the `tune` or `graph` group, given to a command that does not read it."""
    owner = key.partition(".")[0]
    what = "a graph" if owner == "graph" else key
    return InputError(f"{what} is read only by `tilesweep {owner}`; use that command, or leave it out")


def unknown_key(key: str) -> InputError:
    known = config_keys()
    if key.startswith("tune.space.") or key == "graph.model":
        return other_command(key)
    if key.startswith("kernel."):
        return InputError(f"unknown key {key}; this kernel's config does not have it")
    if key.startswith("op."):
        return InputError(f"unknown key {key}; not every op that was chosen has it")
    # A short form such as `k_slices` or `m` means the key that ends with it.
    ending = [each for each in known if f".{key}." in f".{each}."]
    return InputError(
        f"unknown key {key}" + (f"; did you mean {ending[0]}?" if ending else suggestion(key, known))
    )


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise _shortened(error) from None
    except yaml.YAMLError as error:
        raise InputError("a config file is not valid YAML: " + " ".join(str(error).split())) from None
    except RecursionError:
        raise InputError("a value in the config is nested too deeply") from None
    except UnicodeDecodeError as error:
        raise InputError(f"a config file is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except ValueError as error:
        if not str(error).startswith("Config group override"):
            raise
        raise InputError("a group takes the name of a preset, as in problem=small or tiling=auto") from None


def _shortened(error: Exception) -> InputError:
    text = str(error).strip()
    if isinstance(error, MissingConfigException) and (extra := _EXTRAS.get(str(error.missing_cfg_file))):
        name, package = extra
        return InputError(f"this launcher needs tilesweep's `{name}` extra: pip install {package}")
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        # A family stands for its variants, as host_gemm does for host_gemm_avx2.
        variants = {kernel.name for kernel in all_kernels() if kernel.family}
        options = ", ".join(option for option in error.options if option not in variants)
        return InputError(f"{group}={name} is not one of {options}{suggestion(name.lower(), error.options)}")
    if found := re.search(r"Ambiguous value for argument '(.*)'", text):
        return InputError(f"{found[1]} has several values; add -m to sweep them")
    if found := re.search(r"Could not override '([\w.]+)'", text):
        return (
            InputError(f"{found[1]} is added with a +: +{found[1]}=NAME")
            if "No match in the defaults" in text
            else unknown_key(found[1])
        )

    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return InputError(" ".join(text.split("\n\n")[0].split()))
    if isinstance(cause, MissingMandatoryValue):
        return InputError(f"{cause.full_key} is still ???; fill it in, or give it on the command line")
    first_line = str(cause).splitlines()[0]
    if cause.full_key and re.match(r"Key '.*' (is )?not in", first_line):
        return unknown_key(str(cause.full_key))
    override = re.search(r"Error merging override (.*)", text)
    section = f"{override[1].partition('=')[0]}." if override else "."
    inside = [key for key in config_keys() if key.startswith(section)]
    if inside and re.match("Invalid type assigned|Cannot merge", first_line):
        return InputError(f"{section[:-1]} has keys of its own: {', '.join(inside)}")
    where = override[1] if override else cause.full_key or text.splitlines()[0]
    return InputError(f"{where}: {first_line}")
