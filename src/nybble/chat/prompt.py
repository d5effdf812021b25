"""The loop at a terminal: reads a message or a command, with line editing."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from nybble.chat.conversation import Conversation
from nybble.chat.pictures import picture_url
from nybble.chat.screen import Screen
from nybble.client import EndpointError
from nybble.core.errors import NybbleError

_HELP = """\
/image FILE...   Attach pictures, as files or URLs, to the next message
/image           Remove the pictures that are attached
/system [TEXT]   Set the system prompt, or remove it
/clear           Begin a new conversation
/exit            Leave, as Ctrl-D does
Enter sends, Alt-Enter begins a new line, and Ctrl-C stops a reply.
To send a message that looks like a command, put a space before it."""


def converse(conversation: Conversation, screen: Screen) -> None:
    session = _new_session()
    screen.note(f"Chatting with {conversation.model}.\n/help lists the commands, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            try:
                _take(session.prompt(">>> "), conversation, screen)
            except NybbleError as error:
                screen.note(f"error: {error}", "red")
            except KeyboardInterrupt:
                screen.note("(Stopped. Ctrl-D leaves.)")


def _new_session() -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    commands = dict.fromkeys(("/system", "/clear", "/exit", "/help")) | {"/image": PathCompleter(expanduser=True)}
    return PromptSession(
        key_bindings=keys,
        completer=NestedCompleter.from_nested_dict(commands),
        complete_style=CompleteStyle.READLINE_LIKE,
        prompt_continuation="... ",
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),  # Answers may be going to a file.
    )


def _take(line: str, conversation: Conversation, screen: Screen) -> None:
    if not (command := re.fullmatch(r"/([a-z]+)(\s.*)?", line, re.DOTALL)):
        if line.strip():
            _say(line, conversation, screen)
        return
    match command[1], (command[2] or "").strip():
        case "image", "":
            conversation.pictures = []
            screen.note("No picture is attached to the next message.")
        case "image", names:
            conversation.pictures += [picture_url(name) for name in _split(names)]
            screen.note(f"Pictures for the next message: {len(conversation.pictures)}.")
        case "system", text:
            conversation.system_prompt = text
            screen.note("The system prompt is set." if text else "There is now no system prompt.")
        case "clear", "":
            conversation.turns, conversation.pictures = [], []
            screen.note("A new conversation.")
        case "exit" | "quit", "":
            raise EOFError
        case "help", "":
            screen.note(_HELP)
        case _:
            raise NybbleError(f"That is not a command. These are:\n{_HELP}")


def _say(line: str, conversation: Conversation, screen: Screen) -> None:
    before = len(conversation.turns)
    try:
        conversation.say(line)
    except EndpointError as error:
        screen.note(f"error: {error}", "red")
        if error.status in (400, 413) and (conversation.system_prompt or conversation.turns):
            screen.note(_what_was_sent(line, conversation))
    except KeyboardInterrupt:
        screen.note("(Stopped. Ctrl-D leaves.)")
    if len(conversation.turns) == before:
        pictures = " Its pictures are still attached, and /image removes them." if conversation.pictures else ""
        screen.note(f"(That message got no answer, and is not in the conversation. Up brings it back.{pictures})")
    screen.note("")


def _what_was_sent(line: str, conversation: Conversation) -> str:
    """A server speaks of "the prompt", which is more than the message. Only some can count the tokens of each part."""
    parts = [f"The request held this message ({len(line):,} characters)"]
    if system := conversation.system_prompt:
        parts.append(f"the system prompt ({len(system):,} characters; /system changes it)")
    if turns := conversation.turns:
        parts.append(f"{len(turns)} earlier messages (/clear begins a new conversation)")
    return f"{' and '.join(parts)}."


def _split(names: str) -> list[str]:
    """A terminal quotes a file that is dropped on it. Tab does not quote the name that it completes."""
    with suppress(ValueError, OSError, RuntimeError):
        if not Path(names).expanduser().exists():
            return shlex.split(names)
    return [names]
