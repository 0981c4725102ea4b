"""Makes Lightning use the session's ranks."""

import contextlib
import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from hpc_session.engine import faults, patches

UNADAPTED = "It may not use all ranks: check its world size, and name its devices, nodes and strategy yourself."


def adapters(
    on_cpu: bool, is_whole: Callable[[], bool], world: Callable[[], int | None]
) -> dict[str, Callable[[Any], None]]:
    """By the module that each is applied to."""
    connector, logger = functools.partial(_connector, on_cpu, is_whole, world), functools.partial(_logger, world)
    found: dict[str, Callable[[Any], None]] = {}
    for package in ("lightning.fabric", "lightning_fabric"):
        found[f"{package}.connector"] = connector
        found[f"{package}.strategies.ddp"] = _sampler
        found[f"{package}.loggers.csv_logs"] = found[f"{package}.loggers.tensorboard"] = logger
        found[f"{package}.plugins.environments.torchelastic"] = _environment
    for package in ("lightning.pytorch", "pytorch_lightning"):
        found[f"{package}.trainer.connectors.accelerator_connector"] = connector
        found[f"{package}.trainer.connectors.signal_connector"] = _signals
        found[f"{package}.loggers.tensorboard"] = logger
        found[f"{package}.strategies.ddp"] = _sampler
    return found


def set_rank(rank: int) -> None:
    """Its loggers write only where this is 0. It reads that once, when it is imported."""
    if module := sys.modules.get("lightning_utilities.core.rank_zero"):
        module.rank_zero_only.rank = rank


def _connector(on_cpu: bool, is_whole: Callable[[], bool], world: Callable[[], int | None], module: Any) -> None:
    # The ranks exist already, so its reason to refuse "ddp" does not apply.
    patches.replace(module, "_IS_INTERACTIVE", False)

    def construct(original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        with faults.guard("adapter for Lightning's arguments", UNADAPTED, KeyError):
            _fit_to_session(call.arguments, on_cpu, is_whole(), world() == 1)
        original(*call.args, **call.kwargs)

    patches.wrap(getattr(module, "_AcceleratorConnector", None) or module._Connector, "__init__", construct)


def _fit_to_session(arguments: dict[str, Any], on_cpu: bool, is_whole: bool, is_alone: bool) -> None:
    here, nodes, size = (int(os.environ[name]) for name in ("LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "WORLD_SIZE"))
    if on_cpu and arguments["accelerator"] in ("auto", "gpu", "cuda"):
        arguments["accelerator"] = "cpu"
    devices, own = arguments["devices"], int(os.environ["LOCAL_RANK"])
    if is_whole and is_alone:
        return _fit_to_one_rank(arguments, own)
    if not is_whole and devices in ("auto", 1, "1"):  # `%%ddp --ranks 0`, as for an evaluation
        arguments["devices"] = 1 if arguments["accelerator"] == "cpu" else [own]
        return None
    agreeing = ("auto", -1, "-1", here, str(here), list(range(here)), ",".join(map(str, range(here))))
    even_share = size % nodes == 0 and devices == size // nodes
    if (devices not in agreeing and not even_share) or arguments["num_nodes"] not in (1, nodes):
        raise ValueError(
            f"devices={devices!r} and num_nodes={arguments['num_nodes']} contradict this session, which has "
            f"{here} ranks on this node and {nodes} node(s). Leave both out, or use devices={here}, "
            f"num_nodes={nodes}. For one model on each device, run the cell with `%%ddp --independent`, and for "
            "one device only, with `%%ddp --ranks 0`."
        )
    arguments.update(devices=here, num_nodes=nodes)
    strategy = arguments["strategy"]
    if isinstance(strategy, str):
        for launcher in ("_notebook", "_spawn", "_fork"):
            strategy = strategy.replace(launcher, "")
        arguments["strategy"] = "ddp" if strategy == "auto" and size > 1 else strategy
    return None


def _fit_to_one_rank(arguments: dict[str, Any], own: int) -> None:
    devices, strategy = arguments["devices"], arguments["strategy"]
    if devices not in ("auto", -1, "-1", 1, "1", [0], [own]) or arguments["num_nodes"] != 1:
        raise ValueError(
            f"devices={devices!r} and num_nodes={arguments['num_nodes']} contradict this cell, in which each rank is "
            "alone on its device. Leave both out."
        )
    if isinstance(strategy, str) and strategy.startswith(("auto", "ddp")):
        arguments.update(strategy="auto", devices=1 if arguments["accelerator"] == "cpu" else [own])
    else:
        arguments["devices"] = own + 1  # a parallel strategy takes the one at LOCAL_RANK


def _logger(world: Callable[[], int | None], module: Any) -> None:
    # Trials that begin at once would all take the same number, and overwrite each other's logs and checkpoints.
    def take_version(original: Any, logger: Any) -> int:
        version: int = original(logger)
        while world() == 1 and "://" not in str(logger.root_dir):
            logger._version = version
            with contextlib.suppress(FileExistsError):
                os.makedirs(logger.log_dir)
                break
            version += 1
        return version

    kind = getattr(module, "CSVLogger", None) or module.TensorBoardLogger
    patches.wrap(kind, "_get_next_version", take_version)


def keep_checkpoints_apart(own_folder: Callable[[str], str], module: Any) -> None:
    def set_up(original: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
        original(callback, *args, **kwargs)
        callback.dirpath = own_folder(os.fspath(callback.dirpath))

    patches.wrap(module.ModelCheckpoint, "setup", set_up)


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
