"""What every route works with."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from starlette.exceptions import HTTPException

from nybble.core.errors import EngineError
from nybble.core.messages import Adapter
from nybble.frontend.adapters import Adapters
from nybble.frontend.admission import Frontend, Reserve
from nybble.frontend.choice import Choice
from nybble.frontend.conversation import Conversation
from nybble.frontend.options import Options
from nybble.frontend.prompts import Prompt
from nybble.server.dispatcher import Dispatcher
from nybble.server.limits.workers import Workers
from nybble.server.profile import Profile


@dataclass(frozen=True)
class Service:
    frontend: Frontend
    dispatcher: Dispatcher
    names: list[str]  # Requests may use any of these.
    root: str  # The model as the user typed it.
    profile: Profile
    adapters: Adapters
    adapter: Adapter | None = None  # The one that a request has chosen.
    tenant: int | None = None  # The number of the request's API key.
    started: int = field(default_factory=lambda: int(time.time()))
    workers: Workers = field(default_factory=Workers)

    @property
    def name(self) -> str:
        """The name that replies carry."""
        return self.adapter.name if self.adapter else self.names[0]

    def for_model(self, name: str) -> "Service":
        """The service that a request's `model` names."""
        listed = self.adapters.listed
        if name in ("", *self.names):
            return self
        if name in listed:
            return replace(self, adapter=listed[name].adapter)
        offered = repr(self.name) + (", and the adapters that /v1/models lists" if listed else "")
        remedy = "To answer to another name, add it to --served-model-name."
        raise HTTPException(404, f"The model {name!r:.200} does not exist. This server has {offered}. {remedy}")

    def stop(self, reason: EngineError) -> None:
        """Ends every open request with `reason`, whether it is in the engine or still waits for its media."""
        self.dispatcher.stop(reason)
        self.workers.stop(reason)

    def admit(self, prompts: Sequence[Prompt], options: Options, reserve: Reserve) -> list[Choice]:
        return self.frontend.admit(prompts, options, reserve, self.adapter, self.tenant)

    def chat(self, conversation: Conversation, options: Options, reserve: Reserve) -> list[Choice]:
        """The one request that every chat API is a spelling of. The deltas of its choices have `pieces`."""
        self.frontend.check_generates()  # Before its template is missed.
        return self.admit([self.frontend.prompts.of_conversation(conversation, parted=True)], options, reserve)
