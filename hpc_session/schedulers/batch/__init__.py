"""The batch schedulers: one adapter for each, which only builds commands and parses replies."""
