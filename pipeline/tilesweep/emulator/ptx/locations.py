"""Follows `.file` and `.loc` to the line of the user's source that an instruction came from."""

import re

from tilesweep.emulator.faults import PtxError
from tilesweep.emulator.ptx.syntax import Location

NO_SOURCE = "<ptx>"

_FILE = re.compile(r'^\s*\.file\s+(\d{1,9})\s+"([^"\n]*)"', re.MULTILINE)
_SYSTEM_HEADER = re.compile(
    r"""/(nvidia/\w+ | cuda[-\d.]* | targets/[\w-]+)/(bin/\.\./+)?include/
      | /triton/language/
      | (^|/)(__nv_\w+\.h | cuda_(fp\d+|bf16|pipeline\w*)\.(h|hpp) | sm_\d+_\w+\.(h|hpp))$""",
    re.VERBOSE,
)


class Locations:
    def __init__(self, ptx: str) -> None:
        # The file table comes after the code that refers to it.
        self._files = dict(_FILE.findall(ptx))
        self._system = {path for path in self._files.values() if _SYSTEM_HEADER.search(path)}
        self._latest: dict[tuple[str, ...], Location] = {}
        self.current: Location | None = None

    def advance(self, words: list[str], ptx_line: int) -> None:
        """Apply `.loc file line column [, function_name label, inlined_at file line column]`."""
        here = tuple(words[1:4])
        location = self._plain(here, ptx_line)
        if "inlined_at" in words:
            site = tuple(words[words.index("inlined_at") + 1 :][:3])
            # A call site that is itself inlined was described by an earlier .loc.
            caller = self._latest.get(site) or self._plain(site, ptx_line)
            hidden = location.file in self._system or location.line == 0
            location = caller if hidden else Location(location.file, location.line, caller)
        self._latest[here] = location
        if location.line:  # line 0 marks code that the compiler merged from several lines
            self.current = location

    def _plain(self, position: tuple[str, ...], ptx_line: int) -> Location:
        if len(position) != 3 or not all(word.isdecimal() for word in position):
            raise PtxError(".loc needs a file, a line and a column", ptx_line)
        return Location(self._files.get(position[0], f"file {position[0]}"), int(position[1]))
