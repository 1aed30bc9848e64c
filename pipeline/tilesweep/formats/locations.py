"""From what the user typed as `problem.file` to the model files on disk."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from tilesweep.errors import InputError

_HUB = "hf://"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_GGUF_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class _NotOnHub(InputError):
    """The repository answered, and has no such file."""


def model_files(file: str, relative_to: Path) -> list[Path]:
    """Every shard of the model, downloaded if need be."""
    if file.startswith(_HUB):
        return _from_hub(file)
    try:
        path = relative_to / Path(file).expanduser()
        if path.is_dir():
            path /= _model_among([each.name for each in path.iterdir()], str(path))
        return _shards(path.name, lambda name: _existing(path.parent / name))
    except (OSError, RuntimeError) as error:  # RuntimeError: ~ names no known user
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    return path.absolute()


def _model_among(names: list[str], place: str) -> str:
    """The one model that a folder or a repository holds."""
    for usual in (_INDEX, _SINGLE):
        if usual in names:
            return usual
    models = sorted(name for name in names if name.endswith(".safetensors.index.json"))
    models = models or sorted(name for name in names if name.endswith((".gguf", ".safetensors")))
    distinct = list({_GGUF_SHARD.sub("", name): name for name in reversed(models)}.values())
    if not distinct:
        raise InputError(f"{place} holds no .gguf or .safetensors file")
    if len(distinct) > 1:
        raise InputError(f"{place} holds {len(distinct)} models; name one, such as {place}/{models[0]}")
    return distinct[0]


def _shards(name: str, fetch: Callable[[str], Path]) -> list[Path]:
    """`fetch` gives a file by its name, from the folder that holds `name`."""
    path = fetch(name)
    if split := _GGUF_SHARD.search(name):
        stem, count = name[: split.start()], int(split[1])
        return [fetch(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
    if not name.endswith(".json"):
        return [path]
    try:
        shards = sorted({str(shard) for shard in json.loads(path.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not a safetensors index: it has no readable weight_map") from None
    return [fetch(shard) for shard in shards]


def _from_hub(address: str) -> list[Path]:
    parts = address.removeprefix(_HUB).strip("/").split("/")
    if len(parts) < 2 or not all(parts):
        raise InputError(f"{address} is neither hf://owner/repo nor hf://owner/repo/file")
    repo = "/".join(parts[:2])

    def shards(name: str) -> list[Path]:
        *folders, last = name.split("/")
        return _shards(last, lambda each: _download(repo, "/".join([*folders, each])))

    if len(parts) > 2:
        return shards("/".join(parts[2:]))
    # The usual names need no listing, so they also work offline, from the cache.
    for usual in (_SINGLE, _INDEX):
        try:
            _download(repo, usual)
        except _NotOnHub:
            continue
        return shards(usual)
    return shards(_model_among(_listing(repo), _HUB + repo))


def _download(repo: str, name: str) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(huggingface_hub.hf_hub_download(repo, name))
    except Exception as error:  # the client's errors share no base: its own, the transport's and the system's
        kind = _NotOnHub if isinstance(error, EntryNotFoundError) else InputError
        raise kind(f"cannot download {_HUB}{repo}/{name}: {_first_sentence(error)}") from None


def _listing(repo: str) -> list[str]:
    import huggingface_hub

    try:
        return huggingface_hub.list_repo_files(repo)
    except Exception as error:
        cause = _first_sentence(error)
        raise InputError(f"cannot download {_HUB}{repo}: no {_SINGLE}, and no listing ({cause})") from None


def _first_sentence(error: Exception) -> str:
    return re.split(r"\.\s|\n", str(error).strip(), maxsplit=1)[0][:200] or type(error).__name__
