"""Input past these limits is refused before a model loads."""

FILE_BYTES = 64 * 2**20
LOG_BYTES = 16 * 2**30
RECORDS = 10_000_000
"""A file of chats or items is streamed. `FILE_BYTES` limits each of its records, and every other file."""
TRANSCRIPT_BYTES = 256 * 2**20
"""A file with a message on each line is held whole."""
ITEMS = 20_000
ITEM_CHARACTERS = 2_000_000
CANDIDATES = 1_024
DISTANCE = 262_144
NEW_TOKENS = 1_024
SCRIPTS = 10_000_000
SCRIPT_STEPS = 1_000
BUNDLE_BYTES = 2 * 2**30
