"""The fuzzer's target for a cache manager: a plain class with `append` and whichever other operations it has."""
