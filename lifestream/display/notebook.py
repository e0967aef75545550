"""Displays for notebooks. They are plain HTML, with no script."""

from lifestream.display.text import templates


def render(macro: str, *arguments: object) -> str:
    """The HTML that one macro of `notebook.html` gives for these arguments."""
    module = templates("lifestream.display").get_template("notebook.html").module
    return str(getattr(module, macro)(*arguments))
