"""What is done to the cache. Each module that defines `ARMS` is found by the registry."""
