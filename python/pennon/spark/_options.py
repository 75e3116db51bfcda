"""Reads a job's options, which are all text, and finds its table."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._database import Database
from .._errors import InvalidInput
from .._table import Table
from .._transport import BlockingConnection, Endpoint

_SPARKS_OWN = {"checkpointlocation", "queryname", "paths"}


def flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("it must be true or false")
    return text.lower() == "true"


def names(text: str) -> list[str]:
    """Names with commas between, or as a JSON list."""
    return list(json.loads(text)) if text.startswith("[") else [name.strip() for name in text.split(",")]


def _tls(text: str) -> bool | str:
    return flag(text) if text.lower() in ("true", "false") else text


class Target(NamedTuple):
    table: str
    endpoint: Endpoint

    @contextmanager
    def opened(self, *, wait: bool = True, timeout: float | None = None) -> Iterator[Table]:
        """Without `wait`, a wrong address is reported at once, which suits a job that has not started yet."""
        with Database(BlockingConnection(self.endpoint, resend=True)) as db:
            yield db.open_table(self.table, wait=wait, timeout=timeout)


class Options:
    def __init__(self, given: Mapping[str, str], default: Endpoint) -> None:
        self._unread = {name.lower(): text for name, text in given.items() if name.lower() not in _SPARKS_OWN}
        self._known: list[str] = []
        # Spark hides an option from its plans and logs if its name has "token" in it, and would show "api_key".
        found = self.take(table=str, path=str, server=str, tls=_tls, token=str)
        if (table := found.get("table", found.get("path"))) is None:
            raise InvalidInput("name the table in the option table, or in load, save or start")
        if "server" in found:
            self.target = Target(table, Endpoint(found["server"], found.get("token", ""), found.get("tls")))
        elif "token" in found or "tls" in found:
            raise InvalidInput("the options token and tls go with server")
        else:
            self.target = Target(table, default)

    def take(self, **parsers: Callable[[str], Any]) -> dict[str, Any]:
        """Those of these options that were given, parsed."""
        self._known += parsers
        found = {}
        for name in parsers.keys() & self._unread.keys():
            try:
                found[name] = parsers[name](self._unread.pop(name))
            except ValueError as error:
                raise InvalidInput(f"cannot read the option {name}: {error}") from None
        return found

    def finish(self) -> None:
        """Refuses an option that nothing took, since one that is misspelt would change the result unnoticed."""
        if self._unread:
            raise InvalidInput(f"{min(self._unread)} is not among the options here: {', '.join(self._known)}")
