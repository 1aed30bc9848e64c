"""The names that a C source defines at file scope. C has no namespaces, so an export renames these."""

import re

_IGNORED = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|^[ \t]*#(?:\\\n|[^\n])*', re.MULTILINE | re.DOTALL
)
_TAGS = ("struct", "union", "enum")


def defined_names(source: str) -> list[str]:
    """Functions with a body, types, tags, enumerators and variables; not what it only declares, as `erff`."""
    tokens = _without_attributes(re.findall(r"\w+|\S", _IGNORED.sub(" ", source)))
    names, place = [], 0
    while place < len(tokens):
        token, before = tokens[place], tokens[place - 1] if place else ""
        after = tokens[place + 1] if place + 1 < len(tokens) else ""
        if token in "([{":
            end = _closing(tokens, place)
            if token == "{" and "enum" in tokens[max(place - 2, 0) : place]:
                names += _enumerators(tokens[place:end])
            elif token == "(" and tokens[end + 1 : end + 2] == ["{"]:
                names.append(before)
            elif token == "(" and after == "*":  # a pointer to a function
                names.append(tokens[place + 2])
            place = end
        elif (
            before != "="
            and token not in _TAGS
            and (after in tuple(";,=[") or (before in _TAGS and after == "{"))
        ):
            names.append(token)
        place += 1
    return [name for name in dict.fromkeys(names) if name.isidentifier()]


def _closing(tokens: list[str], place: int) -> int:
    depth = 0
    for end in range(place, len(tokens)):
        depth += (tokens[end] in "([{") - (tokens[end] in ")]}")
        if depth == 0:
            break
    return end


def _without_attributes(tokens: list[str]) -> list[str]:
    kept, place = [], 0
    while place < len(tokens):
        if tokens[place] == "__attribute__":
            place = _closing(tokens, place + 1)
        else:
            kept.append(tokens[place])
        place += 1
    return kept


def _enumerators(tokens: list[str]) -> list[str]:
    names, place = [], 0
    while place + 1 < len(tokens):
        if tokens[place] in "{,":
            names.append(tokens[place + 1])
        place = _closing(tokens, place) if tokens[place] == "(" else place + 1
    return names
