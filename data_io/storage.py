"""Files by location: an absolute local path or an fsspec URI."""

from __future__ import annotations

import errno
import os
import posixpath
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import tenacity
from filelock import FileLock
from fsspec.implementations.local import LocalFileSystem

from data_io.atomic import clear_partial_files, replacing
from data_io.files import File, is_litter, local_file, remote_file, walk
from detectors.errors import InputError, UnreachableError

MAX_TEXT_BYTES = 64 * 2**20
OUTAGE_SECONDS = 600
_CONNECTION_ERRORS = frozenset(
    {"ConnectionError", "HTTPClientError", "ClientConnectionError", "ClientPayloadError", "TimeoutError"}
)
_answered: set[str] = set()

# A store that has never answered is more likely a mistake than an outage, and is reported at once.
_retry_on_outage = tenacity.retry(
    retry=lambda state: bool(
        state.outcome and isinstance(state.outcome.exception(), UnreachableError) and _store(state.args[0]) in _answered
    ),
    wait=tenacity.wait_fixed(1),
    stop=lambda state: (state.seconds_since_start or 0) > OUTAGE_SECONDS,
    reraise=True,
)


def is_local(uri: str) -> bool:
    return "://" not in uri


def locate(location: str | os.PathLike[str]) -> str:
    """The form of a location that means the same in every process."""
    text = os.fspath(location).removeprefix("file://")
    if not is_local(text) and "@" in _store(text):  # locations are recorded in runs, logs and MLflow
        raise InputError("A location must not hold a user name or password. Give credentials in the environment.")
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text.rstrip("/")


def _store(uri: str) -> str:
    """The scheme and the bucket or host."""
    return "/".join(uri.split("/")[:3])


def join(base: str, *parts: str) -> str:
    scheme, separator, path = base.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(path, *parts))


def parent(uri: str) -> str:
    return posixpath.dirname(uri)


def name(uri: str) -> str:
    return posixpath.basename(uri)


def stem(uri: str) -> str:
    return posixpath.splitext(name(uri))[0]


def suffix(uri: str) -> str:
    return posixpath.splitext(uri)[1].lower()


def filesystem(uri: str) -> tuple[Any, str]:
    if is_local(uri):
        return LocalFileSystem(), uri
    # Cached listings would hide what other processes write.
    found: tuple[Any, str] = fsspec.core.url_to_fs(uri, use_listings_cache=False)
    return found


@contextmanager
def _access(verb: str, uri: str) -> Iterator[tuple[Any, str]]:
    try:
        yield filesystem(uri)
        _answered.add(_store(uri))
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{uri} does not exist." if verb == "read" else f"Cannot {verb} {uri}: {error}") from None
    except Exception as error:  # each back end has its own classes, and botocore's are not OSErrors
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        kinds = {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}
        if not is_local(uri) and (kinds & _CONNECTION_ERRORS or getattr(error, "errno", None) == errno.EBUSY):
            raise UnreachableError(f"Cannot {verb} {uri}: {cause}. Check the network and the endpoint.") from None
        raise InputError(f"Cannot {verb} {uri}: {str(cause).rstrip('.')}. {_remedy(uri, error)}") from None


def _remedy(uri: str, error: Exception) -> str:
    if uri.startswith("s3://"):
        return "Check the AWS_* variables or the node's role."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space, and run the same command again."
    return "Check the location and its permissions."


@_retry_on_outage
def exists(uri: str) -> bool:
    with _access("read", uri) as (fs, path):
        return bool(fs.exists(path))


@_retry_on_outage
def is_folder(uri: str) -> bool:
    with _access("read", uri) as (fs, path):
        return bool(fs.info(path)["type"] == "directory")


@_retry_on_outage
def describe(uri: str) -> File:
    with _access("read", uri) as (fs, path):
        return local_file(uri) if is_local(uri) else remote_file(uri, fs.info(path))


@_retry_on_outage
def read_bytes(uri: str, first: int | None = None) -> bytes:
    with _access("read", uri) as (fs, path):
        return bytes(fs.cat_file(path, end=first))


@_retry_on_outage
def read_whole(uri: str, limit: int = MAX_TEXT_BYTES, kind: str = "text") -> bytes:
    with _access("read", uri) as (fs, path), fs.open(path, "rb") as stream:
        data = bytes(stream.read()) if stream.size <= limit else None
    if data is None:
        raise InputError(
            f"{uri} is larger than the limit of {limit >> 20:,} MiB for a {kind} file. Is it the right one?"
        )
    return data


def read_text(uri: str, limit: int = MAX_TEXT_BYTES) -> str:
    data = read_whole(uri, limit)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{uri} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None


def open_binary(uri: str) -> IO[bytes]:
    """Opens for reading in blocks.

    The default read-ahead would fetch most of a file to read one window.
    """
    with _access("read", uri) as (fs, path):
        stream: IO[bytes] = fs.open(path, "rb", cache_type="blockcache", block_size=2**20)
        return stream


@_retry_on_outage
def write_bytes(uri: str, data: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    with _access("write", uri) as (fs, path):
        if is_local(uri):
            with replacing(Path(path)) as stream:
                stream.write(data)
        else:
            fs.pipe_file(path, data)


@contextmanager
def writing(uri: str) -> Iterator[IO[bytes]]:
    """Opens a file for writing in pieces. Readers see the old content or the new, never a part."""
    with _access("write", uri), replacing(Path(uri)) if is_local(uri) else tempfile.NamedTemporaryFile() as stream:
        yield stream
        if not is_local(uri):
            stream.flush()
            _upload(uri, stream.name)


@_retry_on_outage
def _upload(uri: str, local: str) -> None:
    with _access("write", uri) as (fs, path):
        fs.put_file(local, path)


@_retry_on_outage
def write_once(uri: str, data: bytes) -> None:
    """Writes a file unless it exists.

    If several processes try at once, only the first writes it.
    """
    with _access("write", uri) as (fs, path):
        try:
            if is_local(uri):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                with FileLock(Path(path).with_name(".lock")):
                    if not fs.exists(path):
                        write_bytes(uri, data)
            else:
                fs.pipe_file(path, data, mode="create")
        except OSError:  # each store refuses in its own way
            if not fs.exists(path):
                raise


@_retry_on_outage
def remove(uri: str) -> None:
    """A file or a folder that satdet named, if it is there."""
    with _access("remove", uri) as (fs, path):
        if is_local(uri) and os.path.isdir(path):
            shutil.rmtree(path)
        elif fs.exists(path):
            for each in fs.find(path):  # `rm` would read the name as a pattern
                fs.rm_file(each)


@_retry_on_outage
def move(uri: str, target: str) -> None:
    """Renames a file within its store, replacing the target."""
    with _access("write", uri) as (fs, path):
        if is_local(uri):
            os.replace(uri, target)
        else:
            fs.cp_file(path, filesystem(target)[1])
            fs.rm_file(path)


def clear_leftovers(folder: str) -> None:
    """Removes the unfinished files that killed processes left under one of satdet's folders."""
    if is_local(folder):
        clear_partial_files(Path(folder), recursive=True)


def require_store(uri: str) -> None:
    """Refuses a missing bucket."""
    if uri.startswith("s3://"):
        with _access("read", uri) as (fs, _), suppress(FileNotFoundError):
            with suppress(PermissionError):  # a role may be limited to a prefix
                fs.call_s3("head_bucket", Bucket=_store(uri).removeprefix("s3://"))
            return
        raise InputError(f"The bucket {_store(uri)} does not exist. Create it, or check the name.")


def require_writable(uri: str) -> None:
    """Refuses, before any work, a local file that could not be written.

    It leaves nothing behind.
    """
    if is_local(uri):
        folder = next(each for each in Path(uri).parents if os.path.exists(each))
        with _access("write", uri), tempfile.TemporaryFile(dir=folder):
            if os.path.isdir(uri):
                raise IsADirectoryError(errno.EISDIR, "It is a folder")


@_retry_on_outage
def children(folder: str) -> list[str]:
    """What lies directly in a folder, or nothing if there is no such folder."""
    with _access("read", folder) as (fs, path):
        entries = fs.ls(path, detail=False) if fs.exists(path) else []
    return sorted(join(folder, name(entry.rstrip("/"))) for entry in entries if entry.rstrip("/") != path)


def existing(uris: Iterable[str]) -> dict[str, File]:
    """Describes the files that exist. In object storage that takes one listing for each folder."""
    wanted, found = defaultdict[str, set[str]](set), {}
    for uri in uris:
        if not is_local(uri):
            wanted[parent(uri)].add(name(uri))
        elif os.path.isfile(uri):
            found[uri] = local_file(uri)
    for folder, names in wanted.items():
        listed = _starting_with(folder, os.path.commonprefix(list(names)))  # noqa: RUF071
        found |= {file.uri: file for file in listed if name(file.uri) in names}
    return found


@_retry_on_outage
def _starting_with(folder: str, prefix: str) -> list[File]:
    # A role may be allowed to read a file and not to list its folder.
    with _access("read", folder) as (fs, path), suppress(FileNotFoundError, PermissionError):
        listed = fs.find(path, maxdepth=1, prefix=prefix, detail=True)
        return [remote_file(join(folder, name(key)), info) for key, info in listed.items()]
    return []


@_retry_on_outage
def list_files(folder: str) -> list[File]:
    """Every file under a folder, in order, without hidden files and what desktops leave behind."""
    with _access("read", folder) as (fs, path):
        if is_local(folder):
            return sorted(walk(folder, frozenset()))
        found = {key[len(path) :].lstrip("/"): info for key, info in fs.find(path, detail=True).items()}
    return [
        remote_file(join(folder, relative), info)
        for relative, info in sorted(found.items())
        if relative and not relative.endswith("/") and not any(map(is_litter, relative.split("/")))
    ]


@_retry_on_outage
def matching(pattern: str) -> list[str]:
    """The one place where a name is a pattern."""
    with _access("read", pattern) as (fs, path):
        paths = [each for each in sorted(fs.glob(path)) if not is_litter(name(each))]
        return paths if is_local(pattern) else [fs.unstrip_protocol(each) for each in paths]
