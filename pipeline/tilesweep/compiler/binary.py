"""What a compiler hands back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """What ptxas gave one entry."""

    registers: int
    spill_bytes: int
    local_bytes: int
    static_shared_bytes: int


@dataclass(frozen=True)
class CudaBinary:
    """The PTX and the cubin of one compile. `lowered` maps each entry, as asked for, to its symbol."""

    ptx: str
    cubin: bytes
    log: str
    lowered: Mapping[str, str]
    compiler: str
    cached: bool = False

    def resources(self, entry: str) -> Resources:
        symbol = re.escape(self.lowered[entry])
        section = re.search(
            rf"Function properties for {symbol}\s(.*?Used \d+ registers[^\n]*)", self.log, re.DOTALL
        )
        if section is None:
            raise ValueError(f"the compiler's log has no resource report for {entry}")

        def number(label: str) -> int:
            found = re.search(rf"(\d+) {label}", section[1])
            return int(found[1]) if found else 0

        return Resources(
            registers=number("registers"),
            spill_bytes=number("bytes spill stores"),
            local_bytes=number("bytes stack frame"),
            static_shared_bytes=number("bytes smem"),
        )
