"""Input past these limits is refused before a model loads."""

FILE_BYTES = 64 * 2**20
ITEMS = 20_000
ITEM_CHARACTERS = 2_000_000
CANDIDATES = 1_024
DISTANCE = 262_144
NEW_TOKENS = 1_024
BUNDLE_BYTES = 2 * 2**30
