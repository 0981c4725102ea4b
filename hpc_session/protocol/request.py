"""What a user asks for. It is stored in a session's record, so its fields are a released format."""

from msgspec import Struct

MAX_RANKS = 4096
MAX_RANKS_PER_GPU = 16
END_MARGIN = 300
AUTOSAVE_EVERY = 1800
CHANGEABLE = ("idle_timeout", "linger", "stall_timeout", "end_margin")  # while the session runs
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"


class Owner(Struct, frozen=True):
    """Identifies a notebook through a restart of its kernel, and through a change of its name."""

    kernel: str  # its connection file, which Jupyter keeps through a restart
    file: str = ""  # the notebook's file, whatever its name is
    path: str = ""  # for messages

    def is_same(self, other: "Owner | None") -> bool:
        return bool(
            other and ((self.kernel and self.kernel == other.kernel) or (self.file and self.file == other.file))
        )


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the user asked for, after configuration is applied. Times are seconds; None is no limit."""

    gpus: int | None = None  # None, without cpu_ranks: all that are visible
    nodes: int | None = None
    gpus_per_node: int | None = None
    gpu_type: str | None = None
    cpu_ranks: int | None = None
    device: str = "cuda"
    scheduler: str = "auto"
    hosts: tuple[str, ...] = ()
    time: int | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    reservation: str | None = None
    constraint: str | None = None
    cpus_per_gpu: int | None = None
    mem: int | None = None  # MiB for each node
    extra: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    python: str | None = None
    container: str | None = None
    mount: tuple[str, ...] = ()
    interface: str | None = None
    whole_nodes: bool | None = None  # None: where the scheduler shows that it can't count GPUs
    slurm_variables: bool = False
    idle_timeout: int | None = 3600
    linger: int | None = 600
    stall_timeout: int | None = 600
    start_timeout: int | None = 600
    start_timeout_given: bool = False  # the default leaves ranks less time than nodes, which may pull images
    end_margin: int | None = None  # None: `END_MARGIN`, or less before a short time limit
    signal: tuple[str, int] | None = None  # its name, and how long before the time limit
    autosave: bool = True
    autosave_every: int | None = None  # in a running loop. None: `AUTOSAVE_EVERY`, or less often if it is slow
    save_dir: str | None = None
    step_guard: bool = True
    training_hooks: bool = True
    ranks_per_gpu: int = 1
    name: str | None = None
    is_extra: bool = False  # it was started beside its notebook's first session
    rehearse: bool = False
    max_gpus: int | None = None
    max_time: int | None = None
    directives: tuple[str, ...] = ()
    launch: str | None = None
    container_runtime: str = "auto"
    inherit_variables: bool = True
    job_wide: bool = False
    parallel_environment: str | None = None
    gpu_resource: str | None = None
    max_gpus_per_pod: int | None = None
    namespace: str | None = None
    pod_template: tuple[str, ...] = ()  # YAML, weakest first
    port_range: tuple[int, int] | None = None
    advertise_address: str | None = None
    report_to: str | None = None

    @property
    def devices(self) -> int | None:
        """What a scheduler is asked for: GPUs, or CPU ranks."""
        return self.cpu_ranks or self.gpus

    @property
    def world_size(self) -> int | None:
        return self.devices and self.devices * self.ranks_per_gpu

    @property
    def slot(self) -> str:
        """Its place among its notebook's sessions, which its saves go by too. The first one's is empty."""
        return (self.name or "") if self.is_extra else ""

    @property
    def backend(self) -> str:
        return "gloo" if self.cpu_ranks or self.device == "cpu" else "nccl"


PRIVATE_OPTIONS = ("env", "setup", "extra", "directives", "launch", "pod_template")  # they may hold secrets


def flag(key: str) -> str:
    """How an option is typed after `%hpc_ddp start`."""
    return "--" + key.replace("_", "-")
