"""Which backend a rank's groups get, and what becomes of one that the user asks for. Pure."""

BOTH = "cpu:gloo,cuda:nccl"
# gloo connects every pair of ranks, which is too slow to do unasked in a larger group.
LARGEST_WITH_GLOO = 256
_CHOICES = {
    "nccl": "nccl",
    "cuda:nccl": "nccl",
    "cpu:gloo": BOTH,
    BOTH: BOTH,
    "gloo": "gloo",
    "cuda:gloo": "gloo",
    "cpu:gloo,cuda:gloo": "gloo",
}
NOT_ON_CPU = "init_process_group was asked for nccl, but these ranks compute on the CPU, so their group uses gloo."


def understand(asked: str | None, own: str) -> str:
    """What `init_process_group(asked)` calls for on ranks whose own backend is `own`: "nccl", "gloo" or BOTH."""
    if asked is None or asked == "undefined":
        return own
    if choice := _CHOICES.get(",".join(sorted(str(asked).lower().split(",")))):
        return choice
    raise ValueError(
        f"init_process_group was given the backend {asked!r}, but a session can only use 'nccl', 'gloo' or "
        f"{BOTH!r}. Leave it out to get this session's, which is {own}."
    )


def serves(has: set[str], wanted: str) -> bool:
    """Whether a group with these backends does all that was asked. One with NCCL never takes GPU tensors to gloo."""
    if wanted == "nccl":
        return "nccl" in has
    return has == ({"gloo", "nccl"} if wanted == BOTH else {"gloo"})


def extended(backend: str, size: int) -> str:
    """An NCCL group also gets gloo, so that CPU tensors work as they did in a rehearsal."""
    return BOTH if backend == "nccl" and size <= LARGEST_WITH_GLOO else backend
