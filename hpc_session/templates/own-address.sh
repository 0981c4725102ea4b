#: Sets $address, if this script runs on the job's first node.
first=$({{list_hosts}} | head -n 1) here=$(uname -n) address=
if [ "${first%%.*}" = "${here%%.*}" ]; then
  address=$(PATH=$PATH:/usr/sbin:/sbin ip -4 -o address show dev {{interface}} | awk -F'[ /]+' '{print $4; exit}')
fi
