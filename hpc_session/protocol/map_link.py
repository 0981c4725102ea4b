"""What a rank and the notebook say to each other during a `map`. They take turns, and the rank begins.

The rank says `Ready`. If the function is the notebook's, it gets that, and says `Ready` again. From then on it gets an
item, and answers with the result or an `ItemFailure`, until it gets `NoMoreItems`. So a result is in the notebook
before its rank begins the next item, and that rank's death can't cost it.
"""

from hpc_session.errors import ErrorKind
from hpc_session.protocol.messages import Message


class Ready(Message):
    sees_folder: bool


class Parcel(Message):
    """The function, an item or a result. It is in this file of the map's folder, or else begins in the buffer."""

    sizes: list[int]
    file: str = ""
    index: int = 0  # of an item


class WantChunk(Message):
    pass


class Chunk(Message):
    """The next part of a parcel is in the buffer."""


class ItemFailure(Message):
    kind: ErrorKind
    summary: str
    traceback: str = ""
    is_last: bool = False  # the rank can take no other item


class NoMoreItems(Message):
    pass


Move = Ready | Parcel | WantChunk | Chunk | ItemFailure | NoMoreItems


class MapTurn(Message):
    cell: int
    move: Move
