"""Text of any length and origin, made fit for a line of the page."""


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def printable(text: str, length: int) -> str:
    return shortened("".join(sign if sign.isprintable() else " " for sign in text), length)
