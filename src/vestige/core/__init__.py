"""The types that the rest is built on: conversations, payloads, arms, probes and backends."""
