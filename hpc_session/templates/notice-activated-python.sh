#: The agent tells the user if the set-up commands activate another Python.
found=$(type -P python || type -P python3)
{{prepare}}
[ "$found" = "$(type -P python || type -P python3)" ] || export HPC_DDP_ACTIVATED="$(type -P python || type -P python3)"
