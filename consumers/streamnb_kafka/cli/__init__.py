"""The command line. A command parses arguments, calls an operation and renders its result."""
