"""Turns a dotted opcode into an operation, refusing any opcode that has a part left unread."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tilesweep.emulator.alu.types import WIDTHS


@dataclass(frozen=True, slots=True)
class Operation:
    """One instruction with all of its modifiers resolved.

    `apply` takes one array for each of `sources`, then the carry flag if `reads_carry`. It returns
    one array; or a tuple, if there are two `results` or it `writes_carry` (the flag comes last).
    """

    sources: tuple[str, ...]
    results: tuple[str, ...]
    apply: Callable[..., Any]
    reads_carry: bool = False
    writes_carry: bool = False


class UnknownFormError(Exception):
    """The modifiers do not make up a form of the instruction."""


class Opcode:
    """An opcode's parts. A builder takes the modifiers that it implements, in any order."""

    def __init__(self, text: str, source_count: int) -> None:
        self.name, *parts = text.split(".")
        self.types = tuple(part for part in parts if part in WIDTHS)
        self.unread = [part for part in parts if part not in WIDTHS]
        self.source_count = source_count

    @property
    def type(self) -> str:
        return self.types[0]

    def take(self, *choices: str) -> str | None:
        """Consumes one of the mutually exclusive `choices`, if there is one."""
        for choice in choices:
            if choice in self.unread:
                self.unread.remove(choice)
                return choice
        return None

    def flag(self, modifier: str, *, allowed: bool = True) -> bool:
        return allowed and self.take(modifier) is not None

    def require(self, *choices: str) -> str:
        choice = self.take(*choices)
        if choice is None:
            raise UnknownFormError
        return choice

    def uniform(self, arity: int, apply: Callable[..., Any]) -> Operation:
        """An operation whose sources and result all have the instruction's type."""
        return Operation((self.type,) * arity, (self.type,), apply)


Builder = Callable[[Opcode], Operation]


class Table:
    """Builders, by instruction name and type suffixes."""

    def __init__(self) -> None:
        self._rows: list[tuple[list[str], list[list[str]], Builder]] = []

    @classmethod
    def union(cls, tables: Iterable["Table"]) -> "Table":
        merged = cls()
        merged._rows = [row for table in tables for row in table._rows]
        return merged

    def define(self, names: str, *suffixes: str) -> Callable[[Builder], Builder]:
        """Registers a builder. Each argument lists its alternatives, separated by spaces."""

        def register(builder: Builder) -> Builder:
            self._rows.append((names.split(), [suffix.split() for suffix in suffixes], builder))
            return builder

        return register

    def build(self, text: str, source_count: int) -> Operation | None:
        opcode = Opcode(text, source_count)
        for names, suffixes, builder in self._rows:
            if opcode.name not in names or len(opcode.types) != len(suffixes):
                continue
            if not all(given in known for given, known in zip(opcode.types, suffixes, strict=True)):
                continue
            try:
                operation = builder(opcode)
            except UnknownFormError:
                return None
            return None if opcode.unread or len(operation.sources) != source_count else operation
        return None
