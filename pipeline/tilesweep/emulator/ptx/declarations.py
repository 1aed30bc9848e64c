"""Parses declarations of registers, variables and function signatures."""

import re
from dataclasses import dataclass

from tilesweep.emulator.faults import PtxError
from tilesweep.emulator.ptx.operands import constant, displacement, integer
from tilesweep.emulator.ptx.syntax import TYPE_BITS, Function, Name, Number, Scope, Variable
from tilesweep.emulator.ptx.tokens import Tokens, is_name
from tilesweep.errors import InputError

SPACES = (".global", ".shared", ".const", ".local", ".param")
_OPAQUE_TYPES = ("texref", "samplerref", "surfref")


@dataclass(frozen=True)
class Parameter:
    """One kernel parameter. A struct passed by value has type "b8"."""

    name: str
    size: int
    alignment: int
    type: str


def _qualifiers(tokens: Tokens) -> tuple[str, int, int]:
    """The type, element size and alignment that precede a declared name."""
    type_, lanes, alignment, pointer = "", 1, 0, False
    while tokens.peek()[0] == ".":
        word = tokens.next()[1:]
        if word == "align":
            value = integer(tokens)
            if value <= 0 or value & (value - 1):
                raise PtxError(f"alignment {value} is not a power of two", tokens.line)
            alignment = alignment if pointer else value  # after .ptr it describes the pointee
        elif word == "attribute":
            tokens.skip_past(")")
        elif word in ("v2", "v4"):
            lanes = int(word[1])
        elif word in TYPE_BITS or word in _OPAQUE_TYPES:
            type_ = word if word in TYPE_BITS else "b64"
        elif word == "ptr" or f".{word}" in SPACES:
            pointer = True
        else:
            raise PtxError(f"unknown type or qualifier .{word}", tokens.line)
    if not type_:
        raise tokens.error("a type")
    size = max(TYPE_BITS[type_] // 8, 1) * lanes
    return type_, size, alignment or size


def registers(tokens: Tokens, scope: Scope) -> None:
    type_, _, _ = _qualifiers(tokens)
    while True:
        name = tokens.name()
        if tokens.accept("<"):
            scope.ranges[name] = (type_, integer(tokens))
            tokens.expect(">")
        else:
            scope.registers[name] = type_
        if not tokens.accept(","):
            return tokens.expect(";")


def _initializer(tokens: Tokens) -> list[Name | Number]:
    if tokens.accept("{"):
        values = _initializer(tokens)
        while tokens.accept(","):
            values += _initializer(tokens)
        tokens.expect("}")
        return values
    if not is_name(tokens.peek()):
        return [constant(tokens)]
    name = tokens.next()
    if name == "generic" and tokens.accept("("):
        name = tokens.name()
        tokens.expect(")")
    return [Name(name, offset=displacement(tokens))]


def _declarator(tokens: Tokens, space: str, type_: str, element: int, alignment: int) -> Variable:
    name, size = tokens.name(), element
    while tokens.accept("["):
        size *= 0 if tokens.peek() == "]" else integer(tokens)
        tokens.expect("]")
    initial = tuple(_initializer(tokens)) if tokens.accept("=") else ()
    needed = len(initial) * (TYPE_BITS[type_] // 8)
    if size < 0 or 0 < size < needed:
        raise PtxError(f"{name} cannot have a size of {size} bytes", tokens.line)
    return Variable(name, space, type_, size or needed, alignment, initial)


def variables(tokens: Tokens, scope: Scope) -> list[Variable]:
    """One statement that starts with a state space."""
    space = tokens.next()[1:]
    qualifiers = _qualifiers(tokens)
    declared = [_declarator(tokens, space, *qualifiers)]
    while tokens.accept(","):
        declared.append(_declarator(tokens, space, *qualifiers))
    tokens.expect(";")
    scope.variables.update((variable.name, variable) for variable in declared)
    return declared


def _parameter_list(tokens: Tokens) -> tuple[Variable, ...]:
    found: list[Variable] = []
    if tokens.accept("("):
        while not tokens.accept(")"):
            if found:
                tokens.expect(",")
            if tokens.peek() not in (".param", ".reg"):
                raise tokens.error("a parameter")
            found.append(_declarator(tokens, tokens.next()[1:], *_qualifiers(tokens)))
    return tuple(found)


def signature(tokens: Tokens) -> Function:
    """From `.entry` or `.func` up to the body."""
    is_entry = tokens.next() == ".entry"
    results = _parameter_list(tokens)
    function = Function(tokens.name(), is_entry, _parameter_list(tokens), results, {})
    while tokens.peek()[0] == ".":
        attribute = tokens.next()[1:]
        if attribute == "pragma":
            tokens.skip_past(";")
            continue
        values = [integer(tokens)] if tokens.peek()[0].isdigit() else []
        while tokens.accept(","):
            values.append(integer(tokens))
        function.attributes[attribute] = tuple(values)
    return function


def missing_entry(entry: str, present: list[str]) -> InputError:
    return InputError(f"the PTX has no kernel named {entry!r}; it has {', '.join(present) or 'none'}")


def parameters(ptx: str, entry: str) -> tuple[Parameter, ...]:
    """The parameters of a kernel. Only its signature is parsed."""
    headers = {match[1]: match for match in re.finditer(r"\.entry\s+([\w$%]+)[^{]*", ptx)}
    if entry not in headers:
        raise missing_entry(entry, list(headers))
    header = headers[entry]
    function = signature(Tokens(header[0], first_line=ptx.count("\n", 0, header.start()) + 1))
    return tuple(Parameter(p.name, p.size, p.alignment, p.type) for p in function.parameters)
