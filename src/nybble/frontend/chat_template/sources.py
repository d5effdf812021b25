"""Where a model's chat template comes from: --chat-template, the checkpoint's files, or Nybble itself."""

import re
from functools import lru_cache
from pathlib import Path

from nybble.checkpoint.config import read_json
from nybble.core.errors import StartupError
from nybble.frontend.tokenizer import Tokenizer

# Some copies of Kimi K2's templates, made for llama.cpp, change a list in place. transformers' sandbox forbids that.
_APPEND = re.compile(r"set _ = (\w+\.\w+)\.append\((\w+)\)")
_POP_FIRST = re.compile(r"set (\w+) = (\w+\.\w+)\.pop\(0\)")


def is_template(source: str) -> bool:
    """Whether this is a chat template. Any text is valid Jinja, so a name or a path would become the whole prompt."""
    return bool(re.search(r"\{[{%]", source)) and "messages" in source and not re.match(r'\s*\{\s*"', source)


def given_template(flag: str | None) -> str | None:
    """Reads the template that --chat-template gives."""
    if flag is not None and "{{" not in flag and "{%" not in flag:
        try:
            flag = Path(flag).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise StartupError(f"--chat-template takes Jinja text or a readable file of it: {error}") from None
    if flag is not None and not is_template(flag):
        raise StartupError(
            "--chat-template is not a Jinja template of `messages`. Give the template itself, not its name or JSON."
        )
    return flag


def processors_template(folder: Path) -> str | None:
    """Reads the template of a vision model's processor, since its tokenizer's may be for text alone."""
    if (folder / "chat_template.jinja").exists() or not (folder / "chat_template.json").exists():
        return None  # The tokenizer reads chat_template.jinja itself.
    source = read_json(folder / "chat_template.json").get("chat_template")
    return source if isinstance(source, str) else None


def built_in_template(folder: Path, tokenizer: Tokenizer) -> str | None:
    """Returns Nybble's template for DeepSeek V3.2, which is published with Python code in place of one."""
    if not tokenizer.exists or tokenizer.require("messages").chat_template or not (folder / "config.json").exists():
        return None
    if read_json(folder / "config.json").get("model_type") != "deepseek_v32":
        return None
    return Path(__file__).with_name("deepseek_v32.jinja").read_text(encoding="utf-8")


@lru_cache(maxsize=8)
def without_list_mutation(source: str) -> str:
    """Returns a template that assigns to a namespace's list, where this one appends to it or pops from it."""
    source = _APPEND.sub(r"set \1 = \1 + [\2]", source)
    return _POP_FIRST.sub(r"set \1 = \2[0] %}{% set \2 = \2[1:]", source)
