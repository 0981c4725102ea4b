#: If the others have arrived, a value that differs is the node's own, and stays.
[ "${HPC_DDP_ARRIVED:+${{{name}}+1}}" ] || export {{name}}={{value}}
