"""Keeps names that come from the user's program as plain text wherever we print them."""

# Control characters, the line and paragraph separators, and the marks that reverse the direction of a line.
_UNSAFE = (*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _UNSAFE}


def printable(text: str) -> str:
    """Return the text on one line, with each character that a terminal would act on spelled as Python escapes it."""
    return text.translate(_ESCAPES)
