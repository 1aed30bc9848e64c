"""LoadWidth: how many bytes of weights one thread loads at once."""

from tilesweep.spec.names import Choice


class LoadWidth(Choice):
    Char4 = "char4"
    Int4 = "int4"
    CHAR4 = Char4
    INT4 = Int4

    @property
    def bytes_per_thread(self) -> int:
        return 4 if self is LoadWidth.Char4 else 16

    @property
    def bytes_per_warp(self) -> int:
        return 32 * self.bytes_per_thread

    def to_json(self) -> str:
        return self.value

    @classmethod
    def from_json(cls, data: str) -> "LoadWidth":
        return cls.parse(data, "load_width")
