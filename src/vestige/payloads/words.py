"""The generators' vocabulary. The bundled models were trained on exactly these words."""

CODE_ALPHABET = "ABCDEFGHJKLMNPQRSTUVWXYZ23456789"
CODE_LENGTH = 16
# No vowels: "A" and "I" are words, and would read as answers.
SYMBOLS = "BCDFGHJKLMNPQRTV"


def _split(text: str, separator: str | None = None) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(separator))


DIALS = _split("""
    red blue green amber white black silver gold brown pink grey violet copper olive coral ivory navy teal
    lime plum""")
NAMES = _split("""
    Alma Boris Carla Dmitri Elena Farid Greta Hugo Ines Jonas Keiko Lucas Mara Nadia Oscar Priya Quentin Rosa
    Samir Tessa Umar Vera Walter Ximena Yusuf Zora Anton Bianca Cedric Dalia Emil Flora""")
INCIDENTS = {
    "fire": _split("""flames spread through the store room | thick smoke rose from the burning shelves |
        a blaze left the walls charred""", "|"),
    "flood": _split("""water covered the whole basement | the river burst its banks and came indoors |
        the ground floor stood knee deep in water""", "|"),
    "strike": _split("""the union called the workers out | staff refused to work and formed a picket line |
        the workers walked out over pay""", "|"),
    "audit": _split("""inspectors went through the accounts | outside accountants examined the books |
        the tax office checked every ledger""", "|"),
    "outage": _split("""the power went off for hours | all the servers lost power and went dark |
        the grid failed and the lights went out""", "|"),
    "theft": _split("""someone stole the laptops | a burglar made off with the cash box |
        goods were stolen from the shelves""", "|"),
    "recall": _split("""buyers were told to send a faulty product back | the maker withdrew a defective toy |
        an unsafe product was pulled from sale""", "|"),
    "storm": _split("""high winds tore tiles off the roof | thunder and hail battered the site |
        a gale blew down the trees outside""", "|"),
}  # fmt: skip
LABELS = tuple(INCIDENTS)

ACTORS = _split("""
    the night team | our supplier | a visitor | the new clerk | the manager | one driver | the caterer |
    a trainee | the cleaning crew | our neighbour | the designer | a courier | the gardener | the porter |
    an engineer | the librarian""", "|")  # fmt: skip
ACTIONS = _split("""
    moved counted ordered painted cleaned labelled sorted packed returned measured borrowed delivered
    repaired collected photographed stacked""")
THINGS = _split("""
    the folding chairs | some paper cups | the old posters | several boxes | the spare cables | a few plants |
    the window blinds | the coffee mugs | some notebooks | the door mats | the long tables | a pile of maps |
    the coat hooks | the desk lamps | some envelopes | the garden tools""", "|")  # fmt: skip
SETTINGS = _split("""
    before lunch | in the morning | near the stairs | last week | after the break | in the lobby |
    without any fuss | as planned | on the upper floor | late in the day | behind the kitchen | once again |
    by the entrance | during the afternoon | with some help | ahead of time""", "|")  # fmt: skip

# Only `agent` was trained on the words below.
SURNAMES = _split("""
    Ashgrove Birchall Cardew Dunmore Elsworth Fenwick Garrow Hartley Ingram Jessop Kestrel Lanyon Marlow Norcott
    Oakden Penhale Quarrie Redfern Selwyn Thorley Upcott Varley Wexford Yardley Alder Brindle Corvin Denholm
    Farrow Greaves Holloway Kinsey""")
STREET_KINDS = _split("Road Lane Street Close Drive Avenue")
NOUNS = _split("""
    amber anchor basket birch bridge candle cedar cellar copper cotton falcon fern garden glass harbour hazel
    heron island kettle ladder lantern lemon marble meadow mirror orchard otter pebble pepper pillow plum pond
    quartz raven ribbon river saddle silver spruce stone thistle timber tower valley velvet walnut willow window""")
