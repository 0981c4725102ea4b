"""Makes Lightning use the session's ranks."""

import functools
import inspect
import os
import signal
from collections.abc import Callable
from typing import Any

from hpc_session.engine import faults, patches

UNADAPTED = "It may not use all ranks: check its world size, and name its devices, nodes and strategy yourself."


def adapters(on_cpu: bool, on_all_ranks: Callable[[], bool]) -> dict[str, Callable[[Any], None]]:
    """By the module that each is applied to."""
    connector = functools.partial(_connector, on_cpu, on_all_ranks)
    found: dict[str, Callable[[Any], None]] = {}
    for package in ("lightning.fabric", "lightning_fabric"):
        found[f"{package}.connector"] = connector
        found[f"{package}.strategies.ddp"] = _sampler
        found[f"{package}.plugins.environments.torchelastic"] = _environment
    for package in ("lightning.pytorch", "pytorch_lightning"):
        found[f"{package}.trainer.connectors.accelerator_connector"] = connector
        found[f"{package}.trainer.connectors.signal_connector"] = _signals
        found[f"{package}.strategies.ddp"] = _sampler
    return found


def _connector(on_cpu: bool, on_all_ranks: Callable[[], bool], module: Any) -> None:
    # The ranks exist already, so its reason to refuse "ddp" does not apply.
    patches.replace(module, "_IS_INTERACTIVE", False)

    def construct(original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        with faults.guard("adapter for Lightning's arguments", UNADAPTED, KeyError):
            _fit_to_session(call.arguments, on_cpu, on_all_ranks())
        original(*call.args, **call.kwargs)

    patches.wrap(getattr(module, "_AcceleratorConnector", None) or module._Connector, "__init__", construct)


def _fit_to_session(arguments: dict[str, Any], on_cpu: bool, on_all_ranks: bool) -> None:
    here, nodes, size = (int(os.environ[name]) for name in ("LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "WORLD_SIZE"))
    if on_cpu and arguments["accelerator"] in ("auto", "gpu", "cuda"):
        arguments["accelerator"] = "cpu"
    devices = arguments["devices"]
    if not on_all_ranks and devices in ("auto", 1, "1"):  # `%%ddp --ranks 0`, as for an evaluation
        arguments["devices"] = 1 if arguments["accelerator"] == "cpu" else [int(os.environ["LOCAL_RANK"])]
        return
    agreeing = ("auto", -1, "-1", here, str(here), list(range(here)), ",".join(map(str, range(here))))
    even_share = size % nodes == 0 and devices == size // nodes
    if (devices not in agreeing and not even_share) or arguments["num_nodes"] not in (1, nodes):
        raise ValueError(
            f"devices={devices!r} and num_nodes={arguments['num_nodes']} contradict this session, which has "
            f"{here} ranks on this node and {nodes} node(s). Leave both out, or use devices={here}, "
            f"num_nodes={nodes}. For one device only, run the cell with `%%ddp --ranks 0`."
        )
    arguments.update(devices=here, num_nodes=nodes)
    strategy = arguments["strategy"]
    if isinstance(strategy, str):
        for launcher in ("_notebook", "_spawn", "_fork"):
            strategy = strategy.replace(launcher, "")
        arguments["strategy"] = "ddp" if strategy == "auto" and size > 1 else strategy


def _signals(module: Any) -> None:
    # Its SIGTERM handler broadcasts from wherever the signal finds each rank, which pairs up the wrong collectives.
    def register(original: Any, connector: Any) -> None:
        earlier = signal.getsignal(signal.SIGTERM)
        original(connector)
        if signal.getsignal(signal.SIGTERM) is not earlier:
            signal.signal(signal.SIGTERM, earlier)

    patches.wrap(module._SignalConnector, "register_signal_handlers", register)


def _environment(module: Any) -> None:
    # It requires as many devices on every node; the connector's adapter has checked the real layout.
    patches.replace(module.TorchElasticEnvironment, "validate_settings", lambda *_, **__: None)


def _sampler(module: Any) -> None:
    # It multiplies nodes by devices, which is wrong where nodes differ.
    arguments = property(lambda strategy: {"num_replicas": strategy.world_size, "rank": strategy.global_rank})
    patches.replace(module.DDPStrategy, "distributed_sampler_kwargs", arguments)
