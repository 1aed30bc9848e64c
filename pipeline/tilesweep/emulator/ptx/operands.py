"""Parses operands, literals and constant expressions."""

import operator
import struct
from collections.abc import Callable

from tilesweep.emulator.faults import PtxError
from tilesweep.emulator.ptx.syntax import Address, Bundle, Name, Number, Operand
from tilesweep.emulator.ptx.tokens import Tokens, is_name

_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "|": (1, operator.or_),
    "^": (2, operator.xor),
    "&": (3, operator.and_),
    "<<": (4, lambda a, b: a << (b & 63)),
    ">>": (4, lambda a, b: a >> (b & 63)),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (6, operator.mul),
    "/": (6, lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)),
}


def _literal(text: str) -> Number:
    prefix = text[:2].lower()
    if prefix == "0f":
        return Number(struct.unpack(">f", bytes.fromhex(text[2:]))[0], int(text[2:], 16))
    if prefix == "0d":
        return Number(struct.unpack(">d", bytes.fromhex(text[2:]))[0])
    digits = text.removesuffix("U")
    if prefix in ("0x", "0b"):
        return Number(int(digits, 0))
    if digits.isdigit():
        return Number(int(digits, 8 if digits[0] == "0" else 10))
    return Number(float(text))


def _term(tokens: Tokens) -> Number:
    if tokens.accept("-"):
        term = _term(tokens)
        return Number(-term.value, None if term.bits is None else term.bits ^ 1 << 31)
    if tokens.accept("+"):
        return _term(tokens)
    if tokens.accept("~"):
        return Number(~_whole(_term(tokens), tokens))
    if tokens.accept("("):
        inner = constant(tokens)
        tokens.expect(")")
        return inner
    if not tokens.peek()[0].isdigit():
        raise tokens.error("an operand")
    try:
        literal = _literal(tokens.peek())
    except (ValueError, struct.error):
        raise tokens.error("a number") from None
    tokens.next()
    return literal


def _whole(number: Number, tokens: Tokens) -> int:
    if not isinstance(number.value, int):
        raise PtxError(f"expected an integer, found {number.value}", tokens.line)
    return number.value


def constant(tokens: Tokens, above: int = 0) -> Number:
    """A constant expression whose operators all bind more tightly than `above`."""
    left = _term(tokens)
    while tokens.peek() in _BINARY and _BINARY[tokens.peek()][0] > above:
        precedence, apply = _BINARY[tokens.next()]
        right = constant(tokens, precedence)
        try:
            left = Number(apply(_whole(left, tokens), _whole(right, tokens)))
        except ZeroDivisionError:
            raise PtxError("a constant is divided by zero", tokens.line) from None
    return left


def integer(tokens: Tokens) -> int:
    return _whole(constant(tokens), tokens)


def displacement(tokens: Tokens) -> int:
    """The `+ 8` or `- 8` after a name, if there is one."""
    return integer(tokens) if tokens.peek() in ("+", "-") else 0


def operand_list(tokens: Tokens, closer: str) -> tuple[Operand, ...]:
    if tokens.accept(closer):
        return ()
    items = [operand(tokens)]
    while tokens.accept(","):
        items.append(operand(tokens))
    tokens.expect(closer)
    return tuple(items)


def _address(tokens: Tokens) -> Address:
    if not is_name(tokens.peek()):
        address = Address(None, integer(tokens))
    else:
        address = Address(Name(tokens.next()), displacement(tokens))
    if tokens.accept(","):
        last = operand_list(tokens, "]")[-1:]
        address.coordinates = last[0].items if last and isinstance(last[0], Bundle) else last
    else:
        tokens.expect("]")
    return address


def operand(tokens: Tokens) -> Operand:
    token = tokens.peek()
    result: Operand
    if token == "WARP_SZ":
        tokens.next()
        return Number(32)
    if is_name(token):
        result = Name(tokens.next(), offset=displacement(tokens))
    elif tokens.accept("["):
        return _address(tokens)
    elif tokens.accept("{"):
        result = Bundle("{", operand_list(tokens, "}"))
    elif tokens.accept("!"):
        return Name(tokens.name(), negated=True)
    elif token == "(" and (is_name(after := tokens.items[tokens.position + 1]) or after == ")"):
        tokens.next()
        return Bundle("(", operand_list(tokens, ")"))
    else:
        return constant(tokens)
    return Bundle("|", (result, Name(tokens.name()))) if tokens.accept("|") else result
