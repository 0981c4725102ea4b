"""Sessions in the pods of one Indexed Job."""
