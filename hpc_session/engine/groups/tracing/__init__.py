"""Where a rank stands in its collectives."""
