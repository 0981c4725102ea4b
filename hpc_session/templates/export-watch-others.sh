#: Listing the folder makes a network file system look again.
(
  while sleep 1 && kill -0 $child 2>/dev/null; do
    : "$failed"*
    if [ -e "$failed" ]; then kill $child; break; fi
  done
) &
