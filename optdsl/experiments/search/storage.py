"""Open an Optuna storage, and keep the credentials of its URL out of every message."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import optuna
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from optdsl.diagnostics.errors import Error

_OPEN_ATTEMPT_COUNT, _RETRY_SECONDS = 20, 0.1
_SQLITE_LOCK_TIMEOUT_SECONDS = 60
_CREATION_CONFLICT_PATTERN = re.compile("already exists|unique|duplicate", re.IGNORECASE)


def redact_url(url: str) -> str:
    """Return `url` without the user, the password and the query, which may hold a password."""
    scheme, _, rest = url.partition("://")
    if scheme.startswith("sqlite") and rest.startswith("/"):
        return url.partition("?")[0]
    # A password may have an unescaped `@` or `?`, so with both, no part is known to be public.
    location = "" if re.search(r"\?.*@", rest) else rest.rpartition("@")[2].partition("?")[0]
    return f"{scheme}://{location}"


def _redact_message(message: str, url: str) -> str:
    """Drivers quote parts of a URL, and take the end of a password with `@` for the host."""
    credentials = url.partition("://")[2].rpartition("@")[0]
    secrets = [credentials.partition(":")[2], *re.findall(r"[?&][^=&]*=([^&]*)", url)]
    pieces = {
        piece
        for secret in (*secrets, *map(unquote, secrets))
        for piece in (secret, *re.split(r"\W", secret))
    }
    for piece in sorted(filter(None, pieces), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", message)
    return message


@contextmanager
def open_storage(url: str | None) -> Iterator[tuple[BaseStorage, str | None]]:
    """Yield the storage and its printable name. Database errors in the block become `Error`."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        if url is None or url in ("sqlite://", "sqlite:///:memory:"):
            yield InMemoryStorage(), None
            return
        if not (isinstance(url, str) and re.match(r"[\w+]+://", url)):
            raise Error("expected `storage` to be a database URL, such as sqlite:///study.db")
        database = _connect_database(url)
        try:
            yield optuna.storages.get_storage(database), redact_url(url)
        except (SQLAlchemyError, StorageInternalError) as error:
            raise _describe_error(url, error.__cause__ or error) from None
        finally:
            database.engine.dispose()
    finally:
        optuna.logging.set_verbosity(verbosity)


def _connect_database(url: str) -> RDBStorage:
    is_sqlite = url.startswith("sqlite")
    sqlite_options = {"connect_args": {"timeout": _SQLITE_LOCK_TIMEOUT_SECONDS}}
    # Optuna treats the URL as a format string.
    template = url.replace("{", "{{").replace("}", "}}")
    for remaining_count in reversed(range(_OPEN_ATTEMPT_COUNT)):
        try:
            return RDBStorage(template, sqlite_options if is_sqlite else {"pool_pre_ping": True})
        except Exception as error:
            cause = error.__cause__ or error
            # Workers that start together all try to create the tables.
            if not (remaining_count and _CREATION_CONFLICT_PATTERN.search(str(cause))):
                raise _describe_error(url, cause) from None
        time.sleep(_RETRY_SECONDS)
    raise AssertionError("unreachable")


def _describe_error(url: str, error: BaseException) -> Error:
    reason = str(error.orig if isinstance(error, DBAPIError) else error)
    if isinstance(error, ImportError):
        reason += "; install this driver of the database"
    reason = _redact_message(" ".join(reason.split()), url)
    return Error(f"cannot use the storage `{redact_url(url)}`: {reason}")
