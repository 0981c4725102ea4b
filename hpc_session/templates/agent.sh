#: For a shared folder. Some launchers hide a task's output and status, so it records both itself.
#!/bin/bash
exec >>{{log}}.log 2>&1
: >{{log}}.running
{{first}}
( trap '' {{warnings}}; {{start}} 3<{{ticket}} ) &
{{wait}}
[ $status = 0 ] || echo $status >{{log}}.failed
rm -f {{log}}.running
exit $status
