"""A rank's side of a recovery: regroup where the coordinator says so, and repair after a failure."""

from hpc_session.engine.groups.exchange import Exchange
from hpc_session.engine.groups.group import Group
from hpc_session.engine.training.observer import Observer
from hpc_session.engine.training.repair.regroup import Regrouper
from hpc_session.engine.training.repair.repairer import Repair
from hpc_session.protocol import messages
from hpc_session.transport.channel import Channel


class Recoverer:
    def __init__(self, group: Group, observer: Observer, channel: Channel) -> None:
        self._group, self._observer, self._channel = group, observer, channel
        self._exchange = Exchange(group)
        self._regrouper = Regrouper(group, observer.census, self._exchange)

    def recover(self, order: messages.Recover, latest: messages.Finished | None, has_aborted_work: bool) -> list[str]:
        """`latest` is how this rank's latest cell ended. Returns what the user must know."""

        def report_regrouped() -> None:
            self._channel.send(messages.Regrouped(has_aborted_work, self._observer.is_guarded))

        notes = []
        if order.generation is None:
            report_regrouped()
        else:
            notes += self._regrouper.regroup(order.generation, report_regrouped)
        if order.cell is not None:
            self._observer.drift.forget()  # the repair has the last word on this cell
            ending = latest if latest and latest.cell >= order.cell else None
            notes += Repair(order, self._group, self._observer, self._exchange).run(ending, has_aborted_work)
        self._observer.release()
        return notes
