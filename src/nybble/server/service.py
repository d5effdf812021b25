"""What every route works with."""

import time
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

from nybble.frontend.admission import Frontend
from nybble.server.dispatcher import Dispatcher


@dataclass(frozen=True)
class Service:
    frontend: Frontend
    dispatcher: Dispatcher
    names: list[str]  # Requests may use any of these.
    root: str  # The model as the user typed it.
    started: int = field(default_factory=lambda: int(time.time()))

    @property
    def name(self) -> str:
        """The name that replies and metrics carry."""
        return self.names[0]

    def check_model(self, name: object) -> None:
        if name not in (None, "", *self.names):
            raise HTTPException(404, f"The model {name!r:.200} does not exist. This server has {self.name!r}.")
