"""Programs that a benchmark runs as subprocesses, in a directory with a streamnb.toml."""
