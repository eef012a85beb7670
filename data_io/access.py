"""Reaches a location's file system, and says what a failure there means."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from detectors.errors import InputError, UnreachableError

OUTAGE_SECONDS = 600
S3_RETRIES = {"mode": "standard", "max_attempts": 3}
"""botocore's own policy, for the quick retries within one call."""
_CONNECTION_ERRORS = frozenset(
    {"ConnectionError", "HTTPClientError", "ClientConnectionError", "ClientPayloadError", "TimeoutError"}
)
_BUSY_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_BUSY_CODES = frozenset({"RequestTimeout", "ConditionalRequestConflict"})
_answered: set[str] = set()
_unsigned: set[str] = set()

# A store that has never answered is more likely a mistake than an outage, and is reported at once.
retry_on_outage = tenacity.retry(
    retry=lambda state: bool(
        state.outcome
        and isinstance(state.outcome.exception(), UnreachableError)
        and store_of(state.args[0]) in _answered
    ),
    wait=tenacity.wait_fixed(1),
    stop=lambda state: (state.seconds_since_start or 0) > OUTAGE_SECONDS,
    reraise=True,
)


def is_local(uri: str) -> bool:
    return "://" not in uri


def is_s3(uri: str) -> bool:
    return uri.startswith("s3://")


def store_of(uri: str) -> str:
    """The scheme and the bucket or host."""
    return "/".join(uri.split("/")[:3])


def filesystem(uri: str, unsigned: bool = False) -> tuple[Any, str]:
    if is_local(uri):
        return LocalFileSystem(), uri
    # Cached listings would hide what other processes write.
    if is_s3(uri):
        from data_io.s3 import S3  # slow to import

        options = {"anon": True} if unsigned or store_of(uri) in _unsigned else {}
        fs = S3(use_listings_cache=False, config_kwargs={"retries": dict(S3_RETRIES)}, **options)
        return fs, fs._strip_protocol(uri)
    found: tuple[Any, str] = fsspec.core.url_to_fs(uri, use_listings_cache=False)
    return found


@contextmanager
def access(verb: str, uri: str) -> Iterator[tuple[Any, str]]:
    """The file system and the path in it. Any failure becomes an InputError."""
    store = store_of(uri)
    was_signed = store not in _unsigned
    try:
        yield filesystem(uri)
        _answered.add(store)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{uri} does not exist." if verb == "read" else f"Cannot {verb} {uri}: {error}") from None
    except Exception as error:  # each back end has its own classes, and botocore's are not OSErrors
        cause = str(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
        kinds = {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}
        is_refusal = is_s3(uri) and bool(kinds & {"PermissionError", "NoCredentialsError"})
        if is_refusal and verb == "read" and was_signed and _turns_out_public(uri):
            raise UnreachableError(f"{store} is public, and is read without keys.") from None
        if is_busy(error):
            _answered.add(store)
            raise UnreachableError(f"Cannot {verb} {uri}: {cause}. The store is failing. Try again later.") from None
        if not is_local(uri) and kinds & _CONNECTION_ERRORS:
            raise UnreachableError(f"Cannot {verb} {uri}: {cause}. Check the network and the endpoint.") from None
        raise InputError(f"Cannot {verb} {uri}: {cause}. {_remedy(uri, error)}") from None


def s3_answer(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and the error code, if s3fs raised this for an answer of the store's."""
    response = getattr(error.__cause__, "response", None)
    if not isinstance(response, dict):
        return None, None
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")


def is_busy(error: BaseException) -> bool:
    """Whether the store answered that the same call may work later."""
    status, code = s3_answer(error)
    return status in _BUSY_STATUSES or code in _BUSY_CODES


def _turns_out_public(uri: str) -> bool:
    """A public bucket refuses a client that looks for keys and has none, and a role that isn't
    allowed it. From then on it is read unsigned. A bucket that has taken the keys stays signed.
    """
    if (store := store_of(uri)) not in _answered:
        fs, path = filesystem(uri, unsigned=True)
        try:
            fs.info(path)
        except FileNotFoundError:
            pass
        except Exception:  # the signed call's error is the one to report
            return False
        _unsigned.add(store)
        _answered.add(store)
    return store in _unsigned


def _remedy(uri: str, error: Exception) -> str:
    if is_s3(uri):
        return "Check the AWS_* variables or the node's role."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space, and run the same command again."
    return "Check the location and its permissions."
