"""The words in which saves are described."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from hpc_session.protocol.save_format import Manifest, Omission
from hpc_session.util.units import format_bytes
from hpc_session.util.wording import count, some

_CAUSES = {
    "no_space": "a save leaves half of the free space. Free some, or start with --save-dir",
    "unfinished": "the save could not be finished",
}
_MOST_LINES = 8


def moment(created: float, now: float) -> str:
    local = time.localtime(created)
    return time.strftime("%H:%M:%S" if local[:3] == time.localtime(now)[:3] else "%Y-%m-%d %H:%M", local)


def size(manifest: Manifest) -> str:
    return format_bytes(manifest.size) if manifest.size >= 1 << 20 else f"{-(-manifest.size // 1024)} KiB"


def brief(manifest: Manifest) -> str:
    step = f"after step {manifest.step}, " if manifest.step else ""
    return f"{step}{size(manifest)}"


def left_out(those: Iterable[Omission]) -> list[str]:
    """One sentence for each cause. Models and optimizers come first."""
    names: dict[str, list[str]] = defaultdict(list)
    for each in sorted(those, key=lambda each: not each.is_training_state):
        cause = each.problem or _CAUSES.get(each.cause, "")
        names[cause].append(each.name + (f" (from {each.cell})" if each.cell else ""))
    lines = [f"Not saved: {some(listed, 20)}: {cause.rstrip('.')}." for cause, listed in names.items()]
    others = [name for listed in list(names.values())[_MOST_LINES:] for name in listed]
    return lines[:_MOST_LINES] + ([f"Not saved either: {some(others, 40)}."] if others else [])


def doubt(manifest: Manifest) -> str:
    return f"Its training state may be wrong: {manifest.doubt}." if manifest.doubt else ""


def needs_set_up(manifest: Manifest) -> str:
    names = some(manifest.needs_set_up)
    return names and f"Only the state of {names} could be saved. Run the cell that makes it before you restore."


def news(folder: str, manifest: Manifest, command: str) -> str:
    """For a user who comes back after a session's end."""
    lacking = [each for each in manifest.left_out if each.is_training_state or each.cause != "cannot_pickle"]
    first = (
        f"The variables of {count(manifest.world_size, 'rank')} were saved at {moment(manifest.created, time.time())} "
        f"({brief(manifest)}), in {folder}. `{command}` brings them back."
    )
    return "\n".join(filter(None, [first, doubt(manifest), needs_set_up(manifest), *left_out(lacking)]))


def listing(found: Sequence[tuple[str, Manifest]]) -> str:
    rows = [("folder", "notebook", "time", "step", "size", "ranks", "")]
    for folder, manifest in found:
        remarks = ["before a restore" if manifest.is_backup else "automatic"] * manifest.is_automatic + [
            "may be wrong"
        ] * bool(manifest.doubt)
        remarks += ["in part"] * (not manifest.is_whole)
        notebook = manifest.owner.path.rpartition("/")[2] if manifest.owner else ""
        created, step = time.strftime("%Y-%m-%d %H:%M", time.localtime(manifest.created)), str(manifest.step or "-")
        rows.append(
            (folder, notebook or "-", created, step, size(manifest), str(manifest.world_size), ", ".join(remarks))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines) if found else "There are no saves. `%hpc_ddp save` makes one."
