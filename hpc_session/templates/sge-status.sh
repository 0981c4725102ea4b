#: `qstat -j` has no state, and the list has no reasons. Times are the site's own, so its clock is asked too.
qstat -g t -r -xml -u "$(id -un)" || exit
echo "asked about $0 at $(date +%FT%T)"
qstat -j "$0" 2>&1 | sed -n '/^error reason/p; /^scheduling info/,$p'; qconf -sc
