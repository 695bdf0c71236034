"""Finds the keywords and other text that repeat people or locations. In doubt, a text is private."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

_MAX_COMPARISON_COUNT = 1_000_000
# These letters have no Unicode decomposition.
BASE_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "ħ": "h", "æ": "ae", "œ": "oe"})
_WORD = re.compile(r"[^\W\d_]+|\d+")
# Thai to Myanmar, Khmer, Hangul and CJK, in which words have no separator or take suffixes.
_UNSEGMENTED_SCRIPT = re.compile("[\u0e00-\u11ff\u1780-\u17ff\u3040-\u9fff\U00020000-\U0003ffff]")
_PATH_SEPARATOR = re.compile(r"[|/\\>:=]")
_NAME_SEPARATOR = re.compile(r"[,;/()]")
# A machine tag such as "geo:lat=43.4", or a pair of decimal coordinates.
_MACHINE_TAG = re.compile(r"\w:[\w.-]{1,64}=|\d\.\d{3,16}\D{1,8}\d{1,3}\.\d{3}")
_ROOT_WORDS = """
    people person persons faces face family friends names who
    places place location locations where geo gps geography country countries state states city cities
    personen leute menschen familie freunde orte ort personnes famille amis lieux lieu personas gente familia amigos
    lugares persone famiglia amici luoghi pessoas locais mensen plaatsen personer platser steder osoby ludzie miejsca
    люди персоны семья места 人物 人 家族 場所 地点 地點 사람 인물 장소
"""
_COUNTRY_ALIASES = {
    "united states": ("us", "usa", "united states of america"),
    "united kingdom": ("uk", "great britain"),
}


def split_words(text: str) -> tuple[str, ...]:
    """Return the words of `text`, without case and accents."""
    if not text.isascii():
        characters = unicodedata.normalize("NFKD", text).casefold().translate(BASE_LETTERS)
        text = "".join(character for character in characters if unicodedata.category(character)[0] != "M")
    return tuple(_WORD.findall(text.lower()))


def list_aliases(place_name: str) -> list[tuple[str, ...]]:
    """Return the words of `place_name` and of each common alternative to it."""
    words = split_words(place_name)
    return [words, *map(split_words, _COUNTRY_ALIASES.get(" ".join(words), ()))]


_ROOTS = frozenset(split_words(_ROOT_WORDS))


def find_private_keywords(
    keywords: Sequence[str], keyword_paths: Iterable[Sequence[str]], people: Sequence[str], places: Sequence[str]
) -> frozenset[str]:
    """Return the `keywords` that repeat one of `people` or `places`, or are part of a hierarchy that names either.

    A keyword repeats a name if the words of either include those of the other. One word of a person's name suffices.
    """
    if not keywords:
        return frozenset()
    keyword_parts = {keyword: tuple(map(split_words, _PATH_SEPARATOR.split(keyword))) for keyword in keywords}
    paths = {*keyword_parts.values(), *(tuple(map(split_words, path)) for path in keyword_paths)}
    names = {
        words for place in places for part in (place, *_NAME_SEPARATOR.split(place)) for words in list_aliases(part)
    }
    for words in map(split_words, people):
        names |= {words, *((word,) for word in words if len(word) > 1)}
    for path in paths:
        root_index = next((index for index, words in enumerate(path) if _ROOTS.intersection(words)), len(path))
        names.update(path[root_index + 1 :])
    names.discard(())
    components = {words for path in paths for words in path if words}
    if len(components) * len(names) > _MAX_COMPARISON_COUNT:
        return frozenset(keywords)
    name_forms = [(frozenset(name), "".join(name)) for name in names]
    matches = {words for words in components if _matches_any_name(words, name_forms)}
    # The other levels of a path to a name are private too: its ancestors narrow it down, and its descendants refine it.
    private = {words for path in paths if matches.intersection(path) for words in path if words}
    symbolic_names = {name for name in (*people, *places) if not split_words(name)}  # Such as an emoji.
    return frozenset(
        keyword
        for keyword, parts in keyword_parts.items()
        if private.intersection(parts) or _MACHINE_TAG.search(keyword) or keyword in symbolic_names
    )


class PrivateNames:
    """A collection's `places`, and the full and first names of its `people`.

    These come from many photos, so a shared word is no match: "Miami Beach" leaves "beach" public.
    """

    def __init__(self, people: Iterable[str], places: Iterable[str]) -> None:
        self._names = {"".join(words) for place in places for words in list_aliases(place)}
        for person in people:
            words = split_words(" ".join(reversed(person.split(",", 1))))  # As in "Curie, Marie".
            self._names |= {"".join(words), "".join(split_words(person)), *words[:1]}
        self._names.discard("")
        self._prefixes = {name[:length] for name in self._names for length in range(1, len(name) + 1)}

    def includes_keyword(self, keyword: str) -> bool:
        """Return True if `keyword`, or a level of it, is one of the names."""
        return any("".join(split_words(part)) in self._names for part in (keyword, *_PATH_SEPARATOR.split(keyword)))

    def occurs_in(self, text: str) -> bool:
        """Return True if consecutive words of `text` are one of the names."""
        candidates: set[str] = set()
        for word in split_words(_UNSEGMENTED_SCRIPT.sub(r" \g<0> ", unicodedata.normalize("NFKD", text))):
            candidates = {start + word for start in ("", *candidates)} & self._prefixes
            if (candidates & self._names) - {"us"}:  # In a sentence, this alias is a pronoun.
                return True
        return False


def _matches_any_name(words: tuple[str, ...], name_forms: list[tuple[frozenset[str], str]]) -> bool:
    """`name_forms` has the set of words and their concatenation, as in a hashtag, for each name."""
    word_set, joined = frozenset(words), "".join(words)
    is_unsegmented = _UNSEGMENTED_SCRIPT.search(joined)
    return any(
        word_set <= name_set
        or name_set <= word_set
        or joined == joined_name
        or joined_name in word_set
        or (is_unsegmented and (joined_name in joined or joined in joined_name))
        for name_set, joined_name in name_forms
    )
