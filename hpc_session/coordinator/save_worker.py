"""The coordinator's work on the saves' folders, in a thread of its own, since that disk may be slow."""

import shutil
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpc_session.coordinator.core import events
from hpc_session.protocol.save_link import SaveSettings
from hpc_session.storage import records, save_files, saves


class SaveWorker:
    def __init__(
        self, record: records.Record, settings: SaveSettings | None, post: Callable[[events.Event], None]
    ) -> None:
        self._record, self._settings, self._post = record, settings, post
        self._thread = ThreadPoolExecutor(1)

    def perform(self, effect: events.CallFiles | events.MeasureSpace | events.TidySaves) -> None:
        self._submit(lambda: self._perform(effect))

    def _submit(self, work: Callable[[], object]) -> None:
        def logged() -> None:
            try:
                work()
            except Exception:
                traceback.print_exc()

        self._thread.submit(logged)

    def _perform(self, effect: events.CallFiles | events.MeasureSpace | events.TidySaves) -> None:
        match effect:
            case events.CallFiles(rank, call):
                self._post(events.FileAnswered(rank, save_files.perform(call)))
            case events.MeasureSpace() if self._settings:
                self._post(events.FreeSpace(shutil.disk_usage(self._settings.root.folder).free))
            case events.TidySaves(folder):
                saves.tidy(Path(folder), self._record)

    def close(self) -> None:
        if settings := self._settings:
            self._submit(lambda: Path(settings.root.marker).unlink(missing_ok=True))
        self._thread.shutdown()
