"""The user's saves: where they are, which is a notebook's latest, and which may be deleted."""

import contextlib
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Owner
from hpc_session.protocol.save_format import MANIFEST, SAVE_FORMAT, Manifest
from hpc_session.protocol.save_link import Location
from hpc_session.storage import records
from hpc_session.storage.save_files import DRAFT, OWN_FILE

KEPT = 2  # automatic saves, for each notebook
_NAMED_BY_US = re.compile(r"(.+-\d{8}-\d{6})-\d+")  # a session's prefix, and a number
_ABANDONED_AFTER = 3600  # ranks may go on saving after their coordinator has gone
_log = logging.getLogger(__name__)


@dataclass
class StoredSave:
    folder: Path
    manifest: Manifest

    def belongs_to(self, owner: Owner | None, cwd: str) -> bool:
        """Without a notebook, a save belongs to the folder in which its session was started."""
        return owner.is_same(self.manifest.owner) if owner else not self.manifest.owner and self.manifest.cwd == cwd


def _index() -> Path:
    """It holds saves, and links to the other folders that do."""
    return records.root().parent / "saves"


def default_root() -> Path:
    return Path(scratch, "hpc-session").absolute() if (scratch := os.environ.get("SCRATCH")) else _index()


def prefix_of(record: records.Record) -> str:
    return f"{record.name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(record.created))}"


def marker_in(folder: Path, record: records.Record) -> Path:
    return folder / f".session-{prefix_of(record)}"


def prepare(folder: Path, record: records.Record) -> Location:
    """Makes a folder ready for this session's saves, or for one of them, so that `find_all` will look there."""
    try:
        _index().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        marker_in(folder, record).touch(0o600)
        link = _index() / f"link-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}"
        if folder != _index() and not link.is_symlink():
            link.symlink_to(folder)
    except OSError as error:
        text = f"Cannot write saves into {folder}: {error.strerror}. Free some space there, or choose another folder."
        raise HpcSessionError(text, "file") from None
    return Location(str(folder), str(marker_in(folder, record)))


def require_room(folder: Path) -> StoredSave | None:
    """For a folder that the user has named. Returns the save that would be replaced."""
    if (folder / MANIFEST).exists():
        return load(folder)
    if folder.exists() and (not folder.is_dir() or not all(OWN_FILE.fullmatch(each) for each in os.listdir(folder))):
        raise HpcSessionError(f"{folder} holds other files. Name a new or empty folder for the save.", "file")
    return None


def decode(data: bytes, folder: Path | str) -> Manifest:
    try:
        if (number := msgspec.json.decode(data, type=dict).get("format")) != SAVE_FORMAT:
            if isinstance(number, int) and number > SAVE_FORMAT:
                text = f"The save in {folder} was made by a newer hpc_session. Upgrade to use it."
                raise HpcSessionError(text, "other_version")
            raise damaged(folder, f"its {MANIFEST} has no known format")
        manifest = msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise damaged(folder, f"its {MANIFEST} can't be read: {error}") from None
    if not manifest.contents:
        raise damaged(folder, f"its {MANIFEST} is another program's")
    return manifest


def damaged(folder: Path | str, problem: str) -> HpcSessionError:
    return HpcSessionError(
        f"The save in {folder} is damaged: {problem}. `%hpc_ddp saves` lists the others.", "damaged_save"
    )


def load(folder: Path) -> StoredSave:
    try:
        return StoredSave(folder, decode((folder / MANIFEST).read_bytes(), folder))
    except (FileNotFoundError, NotADirectoryError):
        raise HpcSessionError(f"There is no save in {folder}. `%hpc_ddp saves` lists them.", "no_save") from None
    except OSError as error:
        raise HpcSessionError(f"Cannot read the save in {folder}: {error.strerror}.", "file") from None


def locate(given: str | os.PathLike[str]) -> Path:
    """A path, or the last part of a listed one."""
    if not os.fspath(given).isprintable() or not os.fspath(given):
        raise HpcSessionError(f"{os.fspath(given)!r:.200} is not a folder's name that a save can have.", "usage")
    path = Path(os.path.expandvars(given)).expanduser().absolute()
    listed = [] if path.exists() else [each for each in _folders() if each.name == os.fspath(given)]
    return Path(os.path.abspath(listed[0] if len(listed) == 1 and _NAMED_BY_US.fullmatch(listed[0].name) else path))


def with_base(folder: Path, trust: bool) -> list[StoredSave]:
    """A save that is ready to be read, and the earlier one that has what it lacks, if that is still there."""
    found = [load(folder)]
    if (base := found[0].manifest.base) and Path(base, MANIFEST).exists():
        earlier = load(Path(base))
        found += [earlier] if earlier.manifest.created < found[0].manifest.created else []  # or it has been replaced
    for save in found:
        for name, size in (save.manifest.files | {MANIFEST: None}).items():
            try:
                status = (save.folder / name).stat()
            except OSError as error:
                raise damaged(save.folder, f"{name}: {error.strerror}") from None
            if size not in (None, status.st_size):
                raise damaged(save.folder, f"{name} has {status.st_size:,} bytes instead of {size:,}")
            if status.st_uid != os.geteuid() and not trust:
                raise HpcSessionError(
                    f"The save in {save.folder} is another user's, and loading it runs code from it. If you trust "
                    "that user, add --trust, or trust=True in Python.",
                    "untrusted",
                )
    return found


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        _log.debug("No saves can be listed in %s.", folder, exc_info=True)
        return []


def _folders() -> Iterator[Path]:
    """Each that holds a save, or the remains of one."""
    linked = [path.readlink() for path in _entries(_index()) if path.is_symlink()]
    for place in dict.fromkeys([_index(), default_root(), *linked]):
        if os.path.exists(place / MANIFEST):
            yield place
        else:
            named = [path for path in _entries(place) if _NAMED_BY_US.fullmatch(path.name) and path.is_dir()]
            yield from (path for path in named if path.stat().st_uid == os.geteuid())


def find_all() -> tuple[list[StoredSave], list[str]]:
    """The saves, oldest first, and a message for each that can't be read."""
    found, problems = [], []
    for folder in dict.fromkeys(_folders()):
        try:
            found.append(load(folder))
        except HpcSessionError as error:
            problems += [str(error)] * (error.kind != "no_save")
    return sorted(found, key=lambda save: save.manifest.created), problems


def of_notebook(owner: Owner | None, cwd: str, slot: str) -> list[StoredSave]:
    """Of one of its sessions, and of the earlier ones in that place."""
    return [save for save in find_all()[0] if save.belongs_to(owner, cwd) and save.manifest.request.slot == slot]


def of_session(record: records.Record) -> list[StoredSave]:
    """With those of its notebook that were there when it ended. It may have been restored from one."""
    found = find_all()[0]
    own = [save for save in found if save.manifest.session == record.identity]
    return own or [save for save in found if str(save.folder) == record.restored_from]


def best(found: Sequence[StoredSave]) -> StoredSave | None:
    """The latest, but one whose state is in doubt only if there is no other."""
    found = [save for save in found if not save.manifest.is_backup]
    return next((save for save in reversed(found) if not save.manifest.doubt), found[-1] if found else None)


def surplus(found: Sequence[StoredSave]) -> list[StoredSave]:
    """Among one notebook's saves, oldest first. No save displaces one that is better in some way. Pure."""
    automatic = [save for save in found if save.manifest.is_automatic]
    backups = [save for save in automatic if save.manifest.is_backup]
    sound = [save for save in automatic if not save.manifest.doubt and not save.manifest.is_backup]
    whole = [save for save in sound if save.manifest.is_whole]
    trained = [save for save in sound if save.manifest.step and not save.manifest.lacks_training_state]
    kept = [*automatic[-1:], *sound[-KEPT:], *whole[-1:], *trained[-1:], *backups[-1:]]
    kept += sorted(trained, key=lambda save: save.manifest.step or 0)[-1:]  # a short trial must not displace a long run
    bases = {save.manifest.base for save in found if save in kept or save not in automatic}
    return [save for save in automatic if save not in kept and str(save.folder) not in bases]


def delete(folder: Path) -> None:
    """Also a damaged save. Files that the user has put there stay."""
    names = [path.name for path in _entries(folder)]
    if not any(map(OWN_FILE.fullmatch, names)) and not _NAMED_BY_US.fullmatch(folder.name):
        load(folder)  # which says what is wrong
    try:
        for name in [MANIFEST, *filter(OWN_FILE.fullmatch, names)]:
            (folder / name).unlink(missing_ok=True)
        if not _entries(folder):
            folder.rmdir()
    except OSError as error:
        raise HpcSessionError(f"Cannot delete {folder}: {error.strerror}.", "file") from None


def tidy(folder: Path, record: records.Record) -> None:
    """After an attempt to save into this folder: deletes what no manifest names, and the saves that are surplus."""
    for draft in folder.glob(f"{'[0-9a-f]' * 12}-?{DRAFT}"):  # first, so that no rank can publish what is deleted below
        draft.unlink(missing_ok=True)
    try:
        save = load(folder)
    except HpcSessionError as error:
        if error.kind == "no_save" and any(map(OWN_FILE.fullmatch, (path.name for path in _entries(folder)))):
            delete(folder)
        with contextlib.suppress(OSError):  # only if it is empty
            folder.rmdir()
        return
    for path in _entries(folder):
        if OWN_FILE.fullmatch(path.name) and path.name not in save.manifest.files:
            path.unlink(missing_ok=True)
    for old in surplus(of_notebook(save.manifest.owner, save.manifest.cwd, save.manifest.request.slot)):
        if str(old.folder) != record.restored_from and not save.manifest.is_backup:  # which a restore follows
            delete(old.folder)


def remove_abandoned() -> None:
    """What sessions that were killed in the middle of a save have left."""
    live = {prefix_of(record) for record in records.load_all()[0] if not records.is_over(record)}
    for folder in list(_folders()):
        if (named := _NAMED_BY_US.fullmatch(folder.name)) and named[1] not in live:
            try:
                kept = load(folder).manifest.files if (folder / MANIFEST).exists() else None
                paths = [path for path in _entries(folder) if OWN_FILE.fullmatch(path.name)]
                if time.time() - max(path.stat().st_mtime for path in (folder, *paths)) < _ABANDONED_AFTER:
                    continue
                if kept is None:
                    delete(folder)
                for path in paths if kept else ():
                    if kept and path.name not in kept:
                        path.unlink()
            except (OSError, HpcSessionError):
                _log.debug("%s was left as it is.", folder, exc_info=True)
