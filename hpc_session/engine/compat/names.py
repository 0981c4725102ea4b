"""Private names that are only recognized, and never called. If one changes, a message or a rule gets less exact."""

# The flight recorder's names for calls that users know by others.
COLLECTIVES = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "coalesced": "batch_isend_irecv",
    # With uneven sizes, these two are batches.
    "_broadcast_oop": "all_gather",
    "ALLGATHER_coalesced": "all_gather",
    "_reduce_oop": "reduce_scatter",
    "REDUCE_SCATTER_coalesced": "reduce_scatter",
}
# The functions in which DDP waits for other ranks.
IN_DDP = ("_engine_run_backward", "_distributed_broadcast_coalesced", "_pre_forward")
# Those that write a checkpoint.
SAVERS = ("save", "save_file", "save_pretrained", "save_checkpoint", "_save_checkpoint", "save_state", "save_model")
# A module that overrides one of these has more state than its parameters and buffers.
STATE_HOOKS = ("get_extra_state", "_save_to_state_dict")
COMPILED_MODULE = "_orig_mod"  # the attribute of what torch.compile returns
CHAINED_SCHEDULERS = "_schedulers"
