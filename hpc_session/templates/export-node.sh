#!/bin/bash
# Runs on each node. Arguments: the number of nodes, where they meet, and the grant.
# A node that fails leaves this file, and the others end when they see it.
nodes=$1 meeting=$2 grant=$3 here=$(uname -n) failed={{marker}}-"${2##*:}"
set --  # or a script that --setup sources would get these arguments
trap '[ $? = 0 ] || [ $nodes = 1 ] || : >"$failed"' EXIT
{{variables}}
#: A node that the grant doesn't name takes the least of any.
if [ "$grant" ]; then  # other jobs' GPUs may be visible too
  granted=$(tr , '\n' <<<"$grant" | awk -F= -v here="${here%%.*}" '{sub(/[.].*/, "", $1); held[$1] += $2} END {
    for (host in held) if (!least || held[host] < least) least = held[host]; print here in held ? held[here] : least}')
  free=$({{python}} -P -m hpc_session.node.gpus "$granted") && [ "$free" ] &&
    export CUDA_VISIBLE_DEVICES=$free CUDA_DEVICE_ORDER=PCI_BUS_ID ||
    echo "Free GPUs could not be told from busy ones, so the first $granted are used." >&2
fi
#: torchrun finds the first node by resolving names, which fails where a node has several.
first=${meeting%:*} role=
if [ "$HPC_DDP_POD_IP" ]; then  # a pod's name is in no DNS
  role="--rdzv-conf is_host=$((JOB_COMPLETION_INDEX == 0)) --local-addr $HPC_DDP_POD_IP"
elif PATH=$PATH:/usr/sbin:/sbin ip -4 -o address show 2>/dev/null | grep -qF " $first/"; then
  role="--rdzv-conf is_host=1 --local-addr $first"
elif [ "${first%%.*}" = "${here%%.*}" ]; then
  role="--rdzv-conf is_host=1"
fi
{{python}} -m torch.distributed.run --nnodes "$nodes" $role \
  --nproc-per-node {{ranks}} \
  --rdzv-backend c10d --rdzv-endpoint "$meeting" {{script}} &
{{wait}}
exit $status
