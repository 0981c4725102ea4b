eval {{command}} || { echo {{complaint}} >&2; exit 1; }
