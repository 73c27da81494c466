"""One model in this process: the `Engine` protocol, and all that is written once above it."""
