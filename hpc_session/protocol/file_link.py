"""Questions about a node's files. Its agent answers them, so they need no live or idle rank. Paths are bytes."""

from msgspec import Struct

from hpc_session.protocol.messages import Message

CHUNK = 4 << 20  # bytes of files in one message
RESCUED = "fetched-"  # and the job's id: the folder for what is copied at a session's end
MOST_FILES = 100_000  # in one list


class SeesFolder(Message):
    """Whether it is the notebook's own."""

    folder: bytes
    marker: bytes  # a new file in it. Empty where the notebook can't make one


class CompareSources(Message):
    """Answered by `Differences`."""

    folder: bytes
    digests: list[tuple[bytes, str]]  # of all source files, by their names within it
    folders: list[tuple[bytes, bytes]]  # to be made. Each with where it leads, if it is a link


class Differences(Struct):
    needed: list[bytes]
    surplus: list[bytes]  # it has got them earlier


class SourceFile(Struct, array_like=True):
    name: bytes
    data: bytes
    mode: int
    modified: int  # nanoseconds


class PutSources(Message):
    """Answered by the paths that the node's own, differing files were moved to."""

    folder: bytes
    sources: list[SourceFile]
    deleted: list[bytes]


class ListFiles(Message):
    """Answered by a list of `NodeFile`."""

    folder: bytes  # the notebook's
    path: bytes | None  # None: the files that would go with the node, and have not been fetched


class NodeFile(Struct, array_like=True, frozen=True):
    path: bytes
    name: bytes  # where it belongs within the notebook's folder
    size: int
    modified: int
    earlier: int = 0  # the time of the version of it that the notebook has, or has got


class ReadFiles(Message):
    """Answered by each piece's bytes, or None for a file that has changed since it was listed."""

    pieces: list[tuple[NodeFile, int]]  # each from that offset, and at most `CHUNK` long


class NoteFetched(Message):
    files: list[NodeFile]


FileQuestion = SeesFolder | CompareSources | PutSources | ListFiles | ReadFiles | NoteFetched
