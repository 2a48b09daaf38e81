"""Text from a log or a model, made fit to stand in a line of ours."""


def one_line(text: str, longest: int) -> str:
    """Printable, on one line and bounded."""
    line = " ".join("".join(char if char.isprintable() else " " for char in text[: 8 * longest]).split())
    return line if len(line) <= longest else line[: longest - 3] + "..."
