"""A reranker's template: the text around a query and a document, which the model reads as one."""

import re
from collections.abc import Callable, Iterable
from itertools import takewhile

QUERY, DOCUMENT = "{query}", "{document}"
_SLOT = re.compile(r"(\{query\}|\{document\})")


def fill(template: str, query: str, document: str) -> str:
    """In one pass, so that a query which spells a slot stays text."""
    given = {QUERY: query, DOCUMENT: document}
    return "".join([given.get(part, part) for part in _SLOT.split(template)])


class Template:
    def __init__(self, text: str, encode: Callable[[list[str]], Iterable[list[int]]]) -> None:
        self.text = text
        empty, *filled = encode([fill(text, word, word) for word in ("", "0", "1 2 3 4")])
        self.own_tokens = len(empty)
        # The tokens that end every row, whatever its texts.
        pairs = zip(*map(reversed, filled), strict=False)
        self._ending = [one for one, _ in takewhile(lambda two: two[0] == two[1], pairs)][::-1]

    def cut(self, ids: list[int], room: int) -> list[int]:
        """The score is read after the template's end, which sentence-transformers keeps too."""
        return ids if len(ids) <= room else ids[: room - len(self._ending)] + self._ending
