#: The pods meet at an address that the first leaves in their shared folder, so they need no Service and no DNS.
meeting={{marker}}-at-$HPC_DDP_JOB
if [ "$JOB_COMPLETION_INDEX" = 0 ]; then
  port=$((20000 + RANDOM % 10000))
  rm -f {{marker}}-$port
  echo "$HPC_DDP_POD_IP:$port" >"$meeting"
  trap 'rm -f "$meeting"' EXIT
fi
until [ -s "$meeting" ]; do
  ((SECONDS < 600)) || { echo "The first pod has not started within 10 minutes." >&2; exit 1; }
  sleep 0.5
done
{{command}} {{nodes}} "$(<"$meeting")" &
trap 'kill $!; wait $!' TERM
wait $!
