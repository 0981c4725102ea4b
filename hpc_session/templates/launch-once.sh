#: For a launcher that reaches all nodes by itself.
hosts=($({{list_hosts}}))
{{command}}
