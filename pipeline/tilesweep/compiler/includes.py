"""Which of the user's headers a source can reach, so that an edit to any of them misses the cache."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n]+)[">]|(\w+))', re.MULTILINE)
_HEADER_SUFFIXES = {".h", ".hh", ".hpp", ".cuh", ".inc", ".inl", ".cu"}


def header_digests(source: str, include_dirs: Sequence[str], options: Sequence[str] = ()) -> dict[str, str]:
    """Path to content digest. It ignores #if, so it may list too much but never too little."""
    folders = [Path(folder) for folder in (*include_dirs, *_values(options, "-I", "--include-path"))]
    forced = "".join(f'#include "{name}"\n' for name in _values(options, "-include", "--pre-include"))
    digests: dict[str, str] = {}
    pending = [((forced + source).encode(), Path.cwd())]
    while pending:
        text, beside = pending.pop()
        for header in _candidates(text, beside, folders):
            if str(header) not in digests:
                content = header.read_bytes()
                digests[str(header)] = hashlib.sha256(content).hexdigest()
                pending.append((content, header.parent))
    return digests


def _candidates(text: bytes, beside: Path, folders: Sequence[Path]) -> Iterator[Path]:
    for name, macro in _INCLUDE.findall(text):
        if macro:  # `#include SOME_MACRO` could name any header
            paths = [path for top in folders for path in top.rglob("*") if path.suffix in _HEADER_SUFFIXES]
        else:
            paths = [folder / name.decode(errors="replace") for folder in (beside, *folders)]
        yield from (path.resolve() for path in paths if path.is_file())


def _values(options: Sequence[str], *flags: str) -> Iterator[str]:
    """The values of flags written as `-Ix`, `-I=x`, `-I x` or as two items."""
    for option, following in zip(options, (*options[1:], ""), strict=False):
        for flag in flags:
            if option.startswith(flag):
                yield option.removeprefix(flag).lstrip("= ") or following
