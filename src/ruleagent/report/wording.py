"""Text of any length and origin, made fit for a line of the page."""


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def printable(text: str, length: int) -> str:
    return shortened("".join(sign if sign.isprintable() else " " for sign in text), length)


def without_middle(text: str, length: int) -> str:
    """Names that begin alike often end differently."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[length // 2 + 1 - length :]}"
