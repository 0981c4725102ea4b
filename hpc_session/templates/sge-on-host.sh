#: A job's own node needs no qrsh, which a parallel environment for one node may not allow.
on_host() {
  here=$(uname -n)
  if [ ${#hosts[@]} = 1 ] || [ "${1%%.*}" = "${here%%.*}" ]; then "${@:2}"; return; fi
  "$SGE_BINARY_PATH/qrsh" -inherit -nostdin -V "$1" "$(printf '%q ' "${@:2}")"
}
