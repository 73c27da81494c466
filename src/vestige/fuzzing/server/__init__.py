"""A live server as a target of the fuzzer."""
