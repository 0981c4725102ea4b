"""Where a session runs: the plan for it, and the allocation that carries the plan out."""
