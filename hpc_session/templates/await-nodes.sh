#: For a job's script, whose end would have all nodes killed while they save. A lost node keeps its file.
for _ in $(seq {{tries}}); do compgen -G {{running}} >/dev/null || break; sleep 0.2; done
