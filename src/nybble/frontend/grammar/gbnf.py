"""Translates GBNF, llama.cpp's notation for grammars, into llguidance's Lark.

GBNF is about characters, whereas llguidance first cuts text into the longest lexemes that it can, and never goes back.
So if `[a-z]+` were a lexeme, nothing could match `[a-z]+ "s"`. To keep the language as it is, a grammar without
recursion becomes a single lexeme, and in any other, each character is one.
"""

import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from nybble.frontend.grammar.lark import Lark
from nybble.frontend.grammar.schemas import BadGrammarError

MAX_CHARACTERS = 2**17
MAX_DEPTH = 128

_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[-trn\\\"\[\]]|[^\\]"
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_SYMBOL = re.compile(
    rf"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<name>[\w-]+)(?P<defined>\s*::=)?
    |"(?P<literal>(?:(?!")(?:{_CHARACTER}))*)"
    |\[(?P<set>(?:(?!\])(?:{_CHARACTER}))+)\]
    |(?P<token>!?<[^<>]*>)
    |(?P<repeat>[*+?]|\{{\s*[0-9]{{1,10}}\s*(?:,\s*[0-9]{{0,10}}\s*)?\}})
    |(?P<mark>[.|()])
    |(?P<stray>.)""",
    re.VERBOSE,
)
Rules = dict[str, list[re.Match[str]]]


def is_gbnf(grammar: str) -> bool:
    return re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", grammar) is not None


def gbnf_to_lark(grammar: str, added_tokens: Mapping[str, int]) -> str:
    if len(grammar) > MAX_CHARACTERS:
        raise BadGrammarError(f"has {len(grammar)} characters; the limit for GBNF is {MAX_CHARACTERS}.")
    return _Writer(_rules_in_use(_read_rules(grammar)), added_tokens).lark()


def _invalid(problem: str, symbol: re.Match[str]) -> BadGrammarError:
    line, text = symbol.string.count("\n", 0, symbol.start()) + 1, symbol.string[symbol.start() :][:30]
    return BadGrammarError(f"is not valid GBNF: {problem}, in line {line} at {text!r}.")


def _read_rules(grammar: str) -> Rules:
    rules: Rules = {}
    body: list[re.Match[str]] | None = None
    for symbol in _SYMBOL.finditer(grammar):
        if symbol["defined"]:
            body = rules[symbol["name"]] = []
        elif symbol["space"]:
            continue
        elif symbol["stray"] or body is None:
            raise _invalid("this is not closed, has an unknown escape, or is out of place", symbol)
        else:
            body.append(symbol)
    return rules


def _rules_in_use(rules: Rules) -> Rules:
    if "root" not in rules:
        raise BadGrammarError("is not valid GBNF: it has no rule named root.")
    used, unread = {"root": rules["root"]}, list(rules["root"])
    while unread:
        if (name := (symbol := unread.pop())["name"]) and name not in used:
            if name not in rules:
                raise _invalid("no rule has this name", symbol)
            used[name] = rules[name]
            unread += rules[name]
    return used


def _is_regular(rules: Rules) -> bool:
    try:
        TopologicalSorter({name: {x["name"] for x in body if x["name"]} for name, body in rules.items()}).prepare()
    except CycleError:
        return False
    return not any(symbol["token"] for body in rules.values() for symbol in body)


class _Writer:
    """Each group and repetition gets a definition of its own, since llguidance allows little nesting within one."""

    def __init__(self, rules: Rules, added_tokens: Mapping[str, int]) -> None:
        self._rules, self._added_tokens, self._is_one_lexeme = rules, added_tokens, _is_regular(rules)
        self._prefix = "T" if self._is_one_lexeme else "r"  # In Lark, capitals make a lexeme.
        self._names = {name: f"{self._prefix}{number}" for number, name in enumerate(rules)}
        self._lines: list[str] = []

    def lark(self) -> str:
        named = [f"{self._names[name]}: {self._choice(iter(body), [])}" for name, body in self._rules.items()]
        return "\n".join([f"start: {self._names['root']}", *named, *self._lines])

    def _define(self, body: str) -> str:
        name = f"{self._prefix}_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _choice(self, symbols: Iterator[re.Match[str]], opened: list[re.Match[str]]) -> str:
        """Reads to the end of the rule, or of the last group that was `opened`."""
        if len(opened) > MAX_DEPTH:
            raise BadGrammarError(f"is nested too deeply: the limit is {MAX_DEPTH}. Flatten it.")
        ways: list[list[str]] = [[]]
        for symbol in symbols:
            if symbol["mark"] == ")" and opened:
                break
            if symbol["mark"] == "|":
                ways.append([])
            elif symbol["mark"] == "(":
                ways[-1].append(self._define(self._choice(symbols, [*opened, symbol])))
            elif symbol["repeat"] and ways[-1]:
                count = re.sub(r"\s", "", symbol["repeat"])
                ways[-1][-1] = '""' if count in ("{0}", "{0,0}") else self._define(f"({ways[-1][-1]}){count}")
            else:
                ways[-1].append(self._item(symbol))
        else:
            if opened:
                raise _invalid("this group is not closed", opened[-1])
        return " | ".join(" ".join(way) or '""' for way in ways)

    def _item(self, symbol: re.Match[str]) -> str:
        if symbol["name"]:
            return self._names[symbol["name"]]
        if symbol["literal"] is not None:
            text = "".join(_character(each, symbol) for each in re.findall(_CHARACTER, symbol["literal"]))
            return Lark.quoted(text) if self._is_one_lexeme or not text else " ".join(map(Lark.quoted, text))
        if symbol["set"]:
            negation = "^" * symbol["set"].startswith("^")
            spans = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", symbol["set"].removeprefix(negation))
            members = ("-".join(f"\\x{{{ord(_character(end, symbol)):x}}}" for end in span if end) for span in spans)
            return f"/[{negation}{''.join(members)}]/"
        if symbol["token"]:
            return self._token(symbol)
        if symbol["mark"] == ".":
            return "/(?s:.)/"
        raise _invalid("this is out of place", symbol)

    def _token(self, symbol: re.Match[str]) -> str:
        negation, spelling = "^" * symbol["token"].startswith("!"), symbol["token"].removeprefix("!")
        if re.fullmatch(r"<\[[0-9,-]+\]>", spelling):
            return f"<[{negation}{spelling[2:]}"
        if spelling not in self._added_tokens:
            raise _invalid("the model has no such token", symbol)
        return f"<[{negation}{self._added_tokens[spelling]}]>"


def _character(spelling: str, symbol: re.Match[str]) -> str:
    if len(spelling) <= 2:
        return spelling if len(spelling) == 1 else _ESCAPES.get(spelling[1], spelling[1])
    if (code := int(spelling[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise _invalid(f"{spelling} is not a character", symbol)
    return chr(code)
