qstat -f "$PBS_JOBID" | tr -d '\n\t' | grep -o 'exec_vnode = [^ ]*' | tr ' +(' '\n' |
  sed -nE 's/^([^:[]+).*:ngpus=([0-9]+).*/\1=\2/p'
