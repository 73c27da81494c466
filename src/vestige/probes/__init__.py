"""Ways to get a secret back. Each module that defines `PROBES` is found by the registry."""
