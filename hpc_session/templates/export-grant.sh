grant=$({{list_grants}} | paste -sd,)
[ "$grant" ] || echo "The scheduler shows no count of GPUs, so all that are visible may be used." >&2
