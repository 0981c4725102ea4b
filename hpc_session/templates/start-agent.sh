#: One block, so that bash has read all of it before a set-up command runs. The ticket comes on descriptor 3.
{
{{prepare}}
exec {{python}} -P -m {{module}} <&3 3<&-
} </dev/null
