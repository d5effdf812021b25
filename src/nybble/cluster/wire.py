"""What the server and its ranks say to each other, beyond the engine's own commands and reports."""

from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from nybble.core.messages import Command, ModelFiles, Ready, Report, Request
from nybble.core.settings import Settings


class Launch(Struct, tag=True):
    """The first message to a rank."""

    settings: Settings
    files: ModelFiles
    rank: int
    cores: int | None  # Those of its host that the ranks there may use, if not all.


class Note(Struct, tag=True):
    """From one starting rank, through the server, to all the others."""

    key: str
    value: bytes


class Phase(Struct, frozen=True, tag=True):
    """What a starting rank has begun to do."""

    name: str
    detail: str = ""
    depends_on: Literal["itself", "other ranks", "the hub"] = "itself"

    def __str__(self) -> str:
        return f"{self.name}, at {self.detail}" if self.detail else self.name


class Failure(Struct, tag=True):
    """A rank's last words."""

    message: str
    is_refusal: bool  # The message is for the user, and names the remedy.


class Commands(Struct, tag=True):
    """To a leader. The choices of one prompt share its pictures, so their pixels travel once, by key."""

    commands: list[Command]
    pixels: dict[bytes, bytes]

    @classmethod
    def pack(cls, commands: Sequence[Command]) -> Self:
        pictures = (picture for each in commands if isinstance(each, Request) for picture in each.pictures)
        bare = [with_pixels(each, {}) if isinstance(each, Request) else each for each in commands]
        return cls(bare, {each.key: each.pixels for each in pictures})

    def unpack(self) -> list[Command]:
        return [with_pixels(each, self.pixels) if isinstance(each, Request) else each for each in self.commands]


ToRank = Launch | Note | Commands
ToServer = Note | Phase | Failure | Ready | Report


def with_pixels(request: Request, pixels: dict[bytes, bytes]) -> Request:
    if not request.pictures:
        return request
    return replace(request, pictures=[replace(each, pixels=pixels.get(each.key, b"")) for each in request.pictures])
