#: Some launchers hide a node's status, so the file that a failed node leaves counts too.
port=$((20000 + RANDOM % 10000))  # below the range that Linux hands out by itself
failed={{marker}}-$port bad=
rm -f "$failed"
{{launch}}
if rm "$failed" 2>/dev/null || [ "$bad" ]; then
  echo "A node has failed. Its error is above." >&2
  exit 1
fi
