"""A call in which each request gets one reply, with a bound on how many are on their way."""

from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from ._errors import Unavailable
from ._transport import Connection, Link

_WINDOW = 8


class Exchange:
    """Use it in a `with`, which ends the call."""

    def __init__(
        self, connection: Connection, link: Link, method: str, hear: Callable[[Any], object] | None = None
    ) -> None:
        self._address = link.address
        self._hear = hear
        self._call = connection.duplex(link, method)
        self._unanswered = 0
        self._last: Any = None

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, *_: object) -> None:
        self._call.cancel()

    async def send(self, request: Message | None) -> None:
        self._call.send(None if request is None else request.SerializeToString())
        self._unanswered += 1
        await self.wait(_WINDOW - 1)

    async def finish(self) -> Any:
        """Says that no more requests will come, and returns the reply to that."""
        await self.send(None)
        return await self.wait()

    async def wait(self, unanswered: int = 0) -> Any:
        """The newest reply, once no more than so many are due."""
        while self._unanswered > unanswered:
            if (reply := await self._call.next()) is None:
                raise Unavailable(f"the node at {self._address} ended the call early")
            self._last = reply
            self._unanswered -= 1
            if self._hear is not None:
                self._hear(reply)
        return self._last
