"""Building a CUDA file that also holds host code, such as a launcher, `main` or a PyTorch binding.

If it does not compile as it is, that code is blanked out of a copy. Every line keeps its number.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from tilesweep.compiler import cache
from tilesweep.compiler.binary import CudaBinary
from tilesweep.compiler.causes import ERROR
from tilesweep.compiler.declarations import Token, TopLevel, tokens, top_levels
from tilesweep.compiler.includes import header_digests
from tilesweep.compiler.standard_headers import standard_headers
from tilesweep.errors import BuildError
from tilesweep.files import read_source, write_atomically
from tilesweep.spec.schedule import Program

_INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')
_DEFINE = re.compile(r"\s*#\s*define\s+(\w+)")
_HOST_LIBRARY = re.compile(
    r"(torch|ATen|c10|pybind11|nanobind|tvm|nvtx3|gtest)/.*|thrust/(host|device)_vector\.h|(Python|mpi|omp|nccl"
    r"|nvml|nvToolsExt|cublas\w*|cudnn\w*|cufft\w*|cusparse\w*|cusolver\w*|curand|cudaTypedefs|cuda_profiler_api)\.h"
)
_BINDINGS = {"torch", "c10", "pybind11", "nanobind"}
_HOST_NAMESPACES = {*_BINDINGS, "at", "py", "chrono"}
_SYSTEM_HEADER = re.compile(
    r"\w+|(sys|bits)/.*|(ctype|errno|fcntl|getopt|inttypes|memory|pthread|signal|stdarg|stdbool|time|unistd)\.h"
)
_SPACES = {"__global__", "__device__", "__constant__", "__shared__", "__managed__"}
_ATTRIBUTES = {"__attribute__", "__declspec", "__launch_bounds__", "__align__", "alignas"}
_LIBRARY_SPACE = re.compile(r"_*[A-Z_]+_(HOST_)?DEVICE\w*")  # as CUTLASS_DEVICE is
# What nvcc, or the headers that are left out, would have brought in.
_USUAL = (
    "cuda_runtime.h",
    "cuda_device_runtime_api.h",
    "cstdint",
    "cfloat",
    "climits",
    "cmath",
    "utility",
    "cuda_fp16.h",
    "cuda_bf16.h",
)


def compile_device_code(program: Program, compile_: Callable[[Program], CudaBinary]) -> CudaBinary:
    """As it is; or else without the source's host code; or else without that of its headers too."""
    headers = header_digests(program.source, program.include_dirs, program.options)
    key = cache.digest("device code", asdict(program), headers)
    if parts := cache.load(key):  # no cache keeps the failures on the way to this
        with contextlib.suppress(BuildError):
            return _compile_copies(program, json.loads(parts["blanked"]), compile_)
    try:
        return compile_(program)
    except BuildError as error:
        failure = error
    if not ERROR.search(failure.log):
        raise failure
    texts = {path: read_source(Path(path)) for path, state in headers.items() if state}
    files = {program.filename: program.source, **texts}
    for changed in ({program.filename}, set(files))[: 1 + bool(texts)]:
        if not (blanked := _without_host_code(program, files, changed)):
            continue
        if len(changed) > 1 and _is_kept(failure, files, blanked):
            break
        try:
            binary = _compile_copies(program, blanked, compile_)
        except BuildError as error:
            if not _is_kept(failure, files, blanked) or _place(failure)[0] not in changed:
                failure = error
        else:
            cache.store(key, {"blanked": json.dumps(blanked).encode()})
            return binary
    raise failure


def _place(error: BuildError) -> tuple[str, int]:
    file, line = found.group(1, 2) if (found := ERROR.search(error.log)) else ("", "0")
    return str(Path(file).resolve()) if "/" in file else file, int(line)


def _is_kept(error: BuildError, files: Mapping[str, str], blanked: Mapping[str, str]) -> bool:
    """Whether the error is in the user's device code."""
    file, line = _place(error)
    with contextlib.suppress(KeyError, IndexError):
        return blanked.get(file, files[file]).split("\n")[line - 1] == files[file].split("\n")[line - 1]
    return False


def _compile_copies(
    program: Program, blanked: Mapping[str, str], compile_: Callable[[Program], CudaBinary]
) -> CudaBinary:
    root = cache.cache_root() / "device-code" / cache.digest(blanked)[:16]
    folders, options, source = program.include_dirs, program.options, blanked[program.filename]
    if copies := {Path(f"{root}{path}"): text for path, text in blanked.items() if path != program.filename}:
        for path in (path for path in copies if not path.exists()):
            write_atomically(path, copies[path])
        for folder in folders:  # so that a path through `..` leads somewhere
            Path(f"{root}{folder}").mkdir(parents=True, exist_ok=True)
        folders = (*(f"{root}{folder}" for folder in folders), *folders)
    usual = "".join(f"#include <{name}>\n" for name in _USUAL)
    options += ("-default-device", "-D__extension__=") * (program.compiler == "nvrtc")
    copy = replace(program, source=f"{usual}#line 1\n{source}", include_dirs=folders, options=options)
    try:
        binary = compile_(copy)
    except BuildError as error:
        raise BuildError(*(text.replace(str(root), "") for text in (str(error), error.log))) from None
    return replace(binary, ptx=binary.ptx.replace(str(root), ""), without_host_code=True)


def _without_host_code(program: Program, files: Mapping[str, str], changed: set[str]) -> dict[str, str]:
    """Host functions and variables go, and so do the types, constants and kernels that nothing left names.

    Nothing is given for files with no host function or host header: there an error is only an error.
    """
    scanned = {name: tokens(text) for name, text in files.items()}
    macros: dict[str, set[str]] = {}
    for token in (token for each in scanned.values() for token in each if token.is_directive):
        if found := _DEFINE.match(token.text):
            macros.setdefault(found[1], set()).update(token.words)
    on_device, attributes = _leading_to(_SPACES, macros), _leading_to(_ATTRIBUTES, macros)
    gone = {name: [*_host_includes(scanned[name], program.compiler)] for name in changed}

    wanted = set(re.findall(r"\w+", " ".join([*program.entries, *program.options])))
    wanted.update(word for name in files.keys() - changed for token in scanned[name] for word in token.words)
    waiting: list[tuple[str, TopLevel, set[str]]] = []  # each is kept once one of its names is wanted
    for name in changed:
        for each in top_levels(scanned[name], attributes - on_device):
            methods = [x for x in each.members if x.head[-1] == "{" and _is_host_method(x, on_device)]
            gone[name] += [token for method in methods for token in _code(method)]
            if (names := _names(each, on_device, macros)) is None:
                wanted |= each.words
            else:
                waiting.append((name, each, names))
    known = 0
    while known < len(wanted):
        known = len(wanted)
        wanted.update(*(macros[name] for name in macros.keys() & wanted))
        named = [each for _, each, names in waiting if names & wanted]
        waiting = [(name, each, names) for name, each, names in waiting if not names & wanted]
        wanted.update(*(each.words for each in named))

    is_host_function = (not names and each.head[-1] == "{" for _, each, names in waiting)
    if not any(gone.values()) and not any(is_host_function):
        return {}
    for name, each, _ in waiting:
        gone[name] += _code(each)
    return {name: _blanked(files[name], gone[name]) for name in changed}


def _names(each: TopLevel, on_device: set[str], macros: Mapping[str, set[str]]) -> set[str] | None:
    """That it is needed under. Host code has none, and None is for what always stays."""
    head, function = each.head, each.function
    words = [word for word in head if word.isidentifier()]
    if not words or head[0] in ("static_assert", "_Pragma") or head[0] not in (words[0], "["):
        return None
    if head[1:] == (";",):  # a macro, or a slip
        return None
    if head[:2] == ("using", "namespace"):
        return set() if _HOST_NAMESPACES & set(words) else None
    if "__global__" in head and function:
        return {function}
    if _is_marked(each, on_device):
        return None
    if function == head[0] and head[-1] != "{":  # a macro, which may declare anything
        return None if function in macros and function not in _leading_to(_BINDINGS, macros) else set()
    if each.is_type or head[0] == "namespace":
        return each.type_names
    if "constexpr" in head or "consteval" in head or (not function and {"const", "concept"} & set(head)):
        return None if function == "operator" else {function} if function else each.variable_names
    return set()


def _is_marked(each: TopLevel, on_device: set[str]) -> bool:
    return any(word in on_device or _LIBRARY_SPACE.fullmatch(word) for word in each.head)


def _is_host_method(each: TopLevel, on_device: set[str]) -> bool:
    """A virtual one stays, since the class's layout rests on it."""
    stays = "virtual" in each.head or ("constexpr" in each.head and "__host__" not in each.head)
    return each.function is not None and not stays and not _is_marked(each, on_device)


def _code(each: TopLevel) -> list[Token]:
    """Its directives stay, but for those that need a loop."""
    return [token for token in each.tokens if not token.is_directive or "unroll" in token.words[:2]]


def _leading_to(words: set[str], macros: Mapping[str, set[str]]) -> set[str]:
    """The words, and the macros that expand to any."""
    more = {name for name, body in macros.items() if body & words} - words
    return _leading_to(words | more, macros) if more else words


def _host_includes(everything: Iterable[Token], compiler: str) -> Iterator[Token]:
    """Only known ones: without a header of the user's own, a kernel might build and be another."""
    for token in everything:
        if token.is_directive and (found := _INCLUDE.match(token.text)):
            is_system = found[1] == "<" and compiler == "nvrtc" and _SYSTEM_HEADER.fullmatch(found[2])
            if _HOST_LIBRARY.fullmatch(found[2]) or (
                is_system and not Path(standard_headers(), found[2]).exists()
            ):
                yield token


def _blanked(text: str, gone: Iterable[Token]) -> str:
    characters = list(text)
    for token in gone:
        characters[token.start : token.start + len(token.text)] = re.sub(r"[^\n]", " ", token.text)
    return "".join(characters)
