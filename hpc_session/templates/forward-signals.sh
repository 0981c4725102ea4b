#: Runs a launcher in the background, so that this script can pass on a signal that only it has got.
(
{{command}}
) &
{{wait}}
exit $status
