"""Another API's request in the terms of a chat request, and the errors of that in the API's own."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nybble.frontend.admission import Reserve
from nybble.frontend.checks import checked
from nybble.frontend.choice import Choice
from nybble.frontend.conversation import Conversation
from nybble.frontend.options import Options
from nybble.server.apis.dialects import GENERATION
from nybble.server.apis.fields import fault, renaming
from nybble.server.apis.tables import Only, no_effect, read, table
from nybble.server.http.wire import Json
from nybble.server.service import Service

_CHAT_ONLY: dict[str, list[object]] = {  # With the values that ask for nothing.
    "n": [1],
    "n_cmpl": [1],
    "best_of": [1],
    "logprobs": [False],
    "top_logprobs": [0],
    "prompt_logprobs": [],
    "logprob_token_ids": [[]],
    "echo": [False],
    "return_token_ids": [False],
    "return_prompt_text": [False],
    "include_reasoning": [True],
    "max_completion_tokens": [],
    "n_predict": [-1],
    "structural_tag": [],
    "response_format": [{"type": "text"}],
    **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar", "whitespace_pattern")},
}
# For a body that is not chat's, but may have its sampling fields. Its replies have a form of their own.
SAMPLING = table(
    GENERATION,
    no_effect("return_tokens_as_token_ids"),
    {"stream_options": no_effect("include_usage continuous_usage_stats")},
    {name: Only(*each, remedy="Leave it out, or use /v1/chat/completions.") for name, each in _CHAT_ONLY.items()},
)
TRANSLATED = SAMPLING | read(" ".join(Conversation.__struct_fields__))


class Image(NamedTuple):
    place: str  # In the body as it was sent.
    url: str
    detail: str | None = None


class Transcript:
    """Chat messages, made of a flat series of what was said. What one role says in a row becomes one message, since
    templates expect a turn's thinking, text and calls together, and many insist that roles alternate.
    """

    def __init__(self) -> None:
        self._turns: list[Json] = []
        self.places: dict[str, str] = {}  # Of each image: in the messages, and in the body.
        self._call_ids: set[str] = set()

    @property
    def messages(self) -> list[Json]:
        """Thoughts are joined only here, since adding each to the text would take time in the square of their count."""
        return [
            turn | {"reasoning": "\n".join(turn["reasoning"])} if "reasoning" in turn else turn for turn in self._turns
        ]

    def say(self, role: str, content: Iterable[str | Image]) -> None:
        for part in content:
            if part or role == "user":
                self._add_part(self._turn(role), part)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._call_ids.add(call_id)
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer_call(self, call_id: str, content: Iterable[str | Image], place: str) -> None:
        if call_id not in self._call_ids:
            raise fault(place, f"answers the call {call_id!r:.100}, which is not before it. Send the whole history.")
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": []})
        for part in content:
            self._add_part(self._turns[-1], part)

    def forget_earlier_thoughts(self) -> None:
        """Those before the user last spoke."""
        last = max((index for index, turn in enumerate(self._turns) if turn["role"] == "user"), default=0)
        for turn in self._turns[:last]:
            turn.pop("reasoning", None)

    def _turn(self, role: str) -> Json:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]

    def _add_part(self, last_message: Json, part: str | Image) -> None:
        parts = last_message["content"]
        if isinstance(part, Image):
            self.places[f"messages[{len(self._turns) - 1}].content[{len(parts)}]"] = part.place
            parts.append({"type": "image_url", "image_url": {"url": part.url, "detail": part.detail}})
        else:
            parts.append({"type": "text", "text": part})


class Translation:
    """Fields that the API does not have, such as `seed` or `chat_template_kwargs`, pass through as they are."""

    def __init__(self, values: Json) -> None:
        self._given = values
        self._fields = values | {"logprobs": None}
        self._origins: dict[str, str] = {}

    def set(self, field: str, value: object, *, origin: str | None = None) -> None:
        """`origin` is what the API calls this field of a Conversation or of Options, if it has another name there."""
        if value is None:
            return
        if origin and self._given.get(field) is not None:
            raise fault(field, f"and `{origin}` set the same thing. Leave out `{field}`.")
        self._fields[field] = value
        self._origins[field] = origin or field

    def set_messages(self, transcript: Transcript, *, origin: str | None = None) -> None:
        self.set("messages", transcript.messages, origin=origin)
        self._origins |= transcript.places

    def set_tools(self, by_place: Mapping[str, Json], choice: str | Json) -> None:
        self.set("tools", list(by_place.values()))
        self.set("tool_choice", choice)
        self._origins |= {f"tools[{index}].function.name": f"{place}.name" for index, place in enumerate(by_place)}

    def forbid_thinking(self, *, origin: str) -> None:
        self.set("enable_thinking", False, origin=origin)
        self.set("thinking_token_budget", 0, origin=origin)  # Not every template has the switch.

    def admit(self, service: Service, reserve: Reserve) -> Choice:
        with renaming(self._origins):
            (choice,) = service.chat(checked(self._fields, Conversation), checked(self._fields, Options), reserve)
        return choice

    def count_tokens(self, service: Service) -> int:
        prompts = service.frontend.prompts
        with renaming(self._origins):
            return len(prompts.tokenize(prompts.of_conversation(checked(self._fields, Conversation))).token_ids)


def function_tool(name: str, description: str, parameters: Json | None, *, strict: bool) -> Json:
    """A template shows a tool as it is, so it has only the keys that say something."""
    details = {"description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {"name": name} | {key: value for key, value in details.items() if value}}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
