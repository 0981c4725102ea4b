"""The public `Session`."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgspec

from hpc_session.client import comparison, link, registry, transfer
from hpc_session.client.attachment import Attachment
from hpc_session.client.output import frontend
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.values import functions, parcel


class Session:
    """Ranks that are ready to run code. Get one from `start`, `attach` or `current`; a `with` block stops it."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Session {self.name}>"

    @property
    def name(self) -> str:
        return self._attachment.record.name

    def run(
        self,
        code: str,
        *,
        ranks: int | str | Sequence[int] | None = None,
        show: int | str | Sequence[int] | None = None,
    ) -> None:
        """Runs code on all ranks, or on `ranks`, and shows the output of all, or of `show`. Raises `CellError`."""
        if not isinstance(code, str):
            raise HpcSessionError("run takes code as text. To run a function, push it, then run its call.")
        self._attachment.run_code(code, ranks, show)

    def push(self, /, *sources: str | Mapping[str, Any], **values: Any) -> None:
        """Copies values to every rank: keywords, a mapping, or names of the notebook's variables."""
        here = functions.namespace()
        for source in sources:
            values |= parcel.look_up([source], here, "here") if isinstance(source, str) else dict(source)
        _require_names(list(values))
        if own := [name for name in ("rank", "local_rank", "world_size", "device") if name in values]:
            raise HpcSessionError(f"Each rank has its own {own[0]}. Push the value under another name.")
        transfer.push(self._attachment, values)

    def pull(self, *names: str, rank: int | str | Sequence[int] = 0) -> Any:
        """A variable's value, or a tuple for several names. For "all" or several ranks, each value is a list."""
        _require_names(names)
        ranks = self._attachment.select(rank, "--rank") or [0]
        pulled = transfer.pull(self._attachment, list(names), ranks)
        single = str(rank).strip().isdecimal()
        values = tuple(pulled[0][name] if single else [each[name] for each in pulled] for name in names)
        return values[0] if len(names) == 1 else values

    def compare(self, *names: str) -> dict[str, bool | None]:
        """Shows whether variables are equal on all ranks, and where not; by default models, optimizers and counters.

        Returns each one's answer. None means that some of it, such as its shards, can't be compared.
        """
        found = comparison.compare(self._attachment, names)
        frontend.say(
            "\n".join(each.text for each in found.values()) or "The ranks have no model, optimizer or counter."
        )
        return {name: each.is_equal for name, each in found.items()}

    def sync(self, *names: str, source: int | str = 0) -> None:
        """Copies variables from one rank to the others, in place."""
        if not names:
            raise HpcSessionError("Name at least one variable.")
        frontend.say(comparison.sync(self._attachment, list(dict.fromkeys(names)), source))

    def status(self) -> dict[str, Any]:
        """The snapshot that `hpc-ddp status --json` prints."""
        status: dict[str, Any] = msgspec.to_builtins(self._attachment.snapshot())
        return status

    def history(self) -> list[dict[str, Any]]:
        """Readings since the start, one row for each rank and moment, ready for `pandas.DataFrame`."""
        samples = link.ask(self._attachment.record, messages.GetHistory(), messages.Samples).samples
        rows: list[dict[str, Any]] = msgspec.to_builtins(samples)
        return rows

    def restart(self) -> None:
        """Replaces the ranks by fresh ones, in the same allocation."""
        self._attachment.restart()

    def stop(self) -> None:
        """Ends the ranks and gives the allocation back."""
        registry.stop(self._attachment.record)
        self._attachment.close()


def _require_names(names: Sequence[object]) -> None:
    if not names:
        raise HpcSessionError("Name at least one variable.")
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()):
            raise HpcSessionError(f"{name!r:.100} is not a variable's name. Assign the value to one first.")
