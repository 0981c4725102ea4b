hosts=($({{list_hosts}}))
for host in "${hosts[@]}"; do
  {{command}} &
done
wait
