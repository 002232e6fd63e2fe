"""Numbers as spreadsheets spell them. Which mark is the decimal one is decided per file."""

import re

_SPELLINGS = {
    mark: re.compile(
        # Thousands are grouped in threes or, in India, in twos before the last three.
        rf"(?P<sign>[-+]?)(?P<whole>\d*|[1-9]\d{{0,2}}(?P<group>[{other} '])"
        rf"(?:\d{{2,3}}(?P=group))*\d{{3}})(?:[{mark}](?P<fraction>\d*))?(?P<power>e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
# Typographic and full-width forms of the signs and marks.
_LOOKALIKES = str.maketrans("\u2212\u2013\uff0d\uff0e\uff0c\u00a0\u202f\u2009\u2019", "---.,   '")


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that fits it: none, '.', ',' or both."""
    # A leading apostrophe and ="..." are how a spreadsheet marks a number kept as text.
    text = cell.translate(_LOOKALIKES).lower().lstrip("'=").strip('" ')
    if text.lstrip("+-") in ("nan", "inf", "infinity") and text[1] not in "+-":
        return dict.fromkeys(_SPELLINGS, float(text))
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    found = {}
    for mark, spelling in _SPELLINGS.items():
        match = spelling.fullmatch(text)
        if match and (match["whole"] or match["fraction"]):
            part = match.groupdict("")
            whole = part["whole"].replace(part["group"], "")
            found[mark] = float(f"{part['sign']}{whole}.{part['fraction']}{part['power']}")
    return found
