said=$(qstat -f "$0"); s=$?
case $s$said in 35*|*"Job has finished"*) qstat -f -x "$0";; esac
printf "%s\n" "$said"
exit $s
