#: Waits for the latest background command, and leaves its $status.
child=$!
{{meanwhile}}
# A scheduler may signal only this script. A signal also ends a wait early.
for name in {{signals}}; do trap "{{pass_on}}; signalled=1" $name; done
name=TERM; trap "{{pass_on}}; signalled=1" {{time_is_up}}
while signalled=; wait $child; status=$?; [ "$signalled" ]; do :; done
