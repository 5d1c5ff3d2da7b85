"""Varied texts for comparing embeddings, taken from what every Python installation holds."""

import codecs
import contextlib
import io
import random
import re
from pydoc_data.topics import topics

# Kinds of text that a manual lacks.
_OTHERS = (
    "cheap flights lisbon march",
    "How long do you boil an egg?",
    "No.",
    "Où se trouve la gare la plus proche, s'il vous plaît ?",
    "Der Vertrag endet am 31. Dezember, sofern er nicht verlängert wird.",
    "明日の東京の天気はどうですか",
    "Поезд отправляется в 18:45 от третьей платформы.",
    "omg that was sooo good 😂😂 #weekend",
    "ORDER 88213-B: 3 x M8 bolts, 12.40 EUR, delivered 2026-03-02",
    "The patient reports a dry cough and mild fever since Tuesday.",
    "Shares fell 4% after the company cut its forecast for the year.",
    "She left the lamp on, though she knew that no one would come.",
    "The keeper saved two penalties, and the visitors went through.",
    "https://example.org/search?q=tide+tables&page=2",
    "!!! ??? ... ---",
    "the the the the the the the the the the the the",
)


def varied_texts(count: int) -> list[str]:
    """Aphorisms, and the headings, prose, code and tables of Python's language reference."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    texts = [*_OTHERS, *codecs.decode(this.s, "rot13").splitlines()[2:]]
    paragraphs = (part for topic in topics.values() for part in re.split(r"\n\s*\n", topic))
    distinct = sorted({" ".join(paragraph.split()) for paragraph in paragraphs} - {""})
    return [*texts, *random.Random(0).sample(distinct, len(distinct))][:count]
