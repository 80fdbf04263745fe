"""The model spec: immutable data that, with the log, determines every count. No I/O."""
