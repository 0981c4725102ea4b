"""Says, once for each DDP model, that its replicas have drifted apart, and why."""

from collections import defaultdict
from collections.abc import Mapping

from hpc_session.protocol import rank_link, traces
from hpc_session.protocol.outcomes import Remark
from hpc_session.util.wording import name_ranks

_KEPT = 200  # moments that wait for more ranks' fingerprints
Moment = tuple[int, str, str, int | None]  # the cell, the model, the series and the step


class Drift:
    def __init__(self) -> None:
        self._moments: dict[Moment, dict[int, traces.Fingerprint]] = {}
        self._suspect: dict[Moment, float] = {}  # since when
        self._told: set[str] = set()

    def handle(self, rank: int, event: rank_link.Fingerprints, now: float) -> None:
        for each in event.fingerprints:
            if each.model not in self._told:
                ranks = self._moments.setdefault(moment := (event.cell, each.model, each.series, each.step), {})
                if rank not in ranks and next(iter(ranks.values()), each).weights != each.weights:
                    self._suspect.setdefault(moment, now)
                ranks.setdefault(rank, each)
        for moment in list(self._moments)[:-_KEPT]:
            if moment not in self._suspect:
                del self._moments[moment]

    def forget(self, cell: int) -> None:
        """After a pause, its steps are counted anew."""
        self._moments = {key: each for key, each in self._moments.items() if key[0] != cell or key in self._suspect}

    def news(self, now: float, patience: float) -> list[Remark]:
        """`patience`: how long to wait for the other ranks, so that the message names them all."""
        texts = []
        for model in sorted({moment[1] for moment, since in self._suspect.items() if now - since >= patience}):
            own = [moment for moment in self._suspect if moment[1] == model]
            earliest = min(own, key=lambda moment: (moment[0], moment[3] is None, moment[3] or 0))
            texts.append(explain(self._moments[earliest]))
            self._told.add(model)
            self._suspect = {moment: since for moment, since in self._suspect.items() if moment not in own}
        return texts


def explain(prints: Mapping[int, traces.Fingerprint]) -> Remark:
    alike = defaultdict(list)
    for rank, each in sorted(prints.items()):
        alike[each.weights].append(rank)
    first = prints[min(prints)]
    odd = [rank for ranks in sorted(alike.values(), key=len, reverse=True)[1:] for rank in ranks]
    who = "Each rank has other weights" if len(alike) == len(prints) else f"The weights of {name_ranks(odd)} differ"
    name = first.name or "model"
    return Remark(
        "drift",
        (
            f"The replicas of {first.name or 'a DDP model'} have drifted apart. {who}, and {_cause(prints)} "
            f"`%hpc_ddp sync {name}` makes them equal; name its optimizer there too. DDP goes on averaging their "
            "gradients, so for separate models, as in a sweep, use `%%ddp --independent`."
        ),
        command=f"%hpc_ddp sync {name}",
    )


def _cause(prints: Mapping[int, traces.Fingerprint]) -> str:
    if any(each.step == 0 for each in prints.values()):
        return "that was so before the cell's first step. Was a checkpoint loaded, or a weight changed, on some only?"
    if not all(each.was_reduced for each in prints.values()):
        return (
            "a step used gradients that were never reduced. Call the DDP model itself, not its `.module` or the "
            "module that it wraps, and keep the last pass before a step outside `no_sync`."
        )
    if len({each.rates for each in prints.values()}) > 1:
        return "the learning rate differs by rank. Does it follow a loss or a counter that each rank has for itself?"
    return (
        "their gradients were reduced. So the optimizer's state differs, or the code changes gradients or weights "
        "by something that each rank has for itself, such as its own random numbers. If the step or the "
        "clipping is compiled, each rank may also round in its own way: "
        "`--env TORCHINDUCTOR_DETERMINISTIC=1` ends that."
    )
