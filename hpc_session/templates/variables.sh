#: Some sites export nothing, Grid Engine drops LD_*, and a login shell replaces PATH.
{{exports}}
export HPC_DDP_ARRIVED=1
case $PATH in *{{path}}*) ;; *) export PATH={{path}}:$PATH ;; esac
