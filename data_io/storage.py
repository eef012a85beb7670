"""Files by location: an absolute local path or an fsspec URI."""

from __future__ import annotations

import errno
import os
import posixpath
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, cast

from filelock import FileLock
from fsspec.spec import AbstractBufferedFile

from data_io.access import access, is_s3, retry_on_outage, store_of
from data_io.access import filesystem as filesystem
from data_io.access import is_local as is_local
from data_io.atomic import clear_partial_files, replacing
from data_io.files import File, is_litter, local_file, remote_file, walk
from detectors.errors import InputError

MAX_TEXT_BYTES = 64 * 2**20


def locate(location: str | os.PathLike[str]) -> str:
    """The form of a location that means the same in every process."""
    text = os.fspath(location).removeprefix("file://")
    if not is_local(text) and "@" in store_of(text):  # locations are recorded in runs, logs and MLflow
        raise InputError("A location must not hold a user name or password. Give credentials in the environment.")
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text.rstrip("/")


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


@retry_on_outage
def exists(uri: str) -> bool:
    # fsspec's own `exists` answers False to some failures.
    with access("read", uri) as (fs, path), suppress(FileNotFoundError):
        return os.path.exists(path) if is_local(uri) else bool(fs.info(path))
    return False


@retry_on_outage
def is_folder(uri: str) -> bool:
    with access("read", uri) as (fs, path):
        return bool(fs.info(path)["type"] == "directory")


@retry_on_outage
def describe(uri: str) -> File:
    with access("read", uri) as (fs, path):
        return local_file(uri) if is_local(uri) else remote_file(uri, fs.info(path))


@retry_on_outage
def read_bytes(uri: str, first: int | None = None) -> bytes:
    with access("read", uri) as (fs, path):
        return bytes(fs.cat_file(path, end=first))


@retry_on_outage
def read_whole(uri: str, limit: int = MAX_TEXT_BYTES, kind: str = "text") -> bytes:
    with access("read", uri) as (fs, path), fs.open(path, "rb") as stream:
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


@retry_on_outage
def open_binary(uri: str) -> IO[bytes]:
    """Opens for reading in blocks. An outage between two blocks is waited out too.

    The default read-ahead would fetch most of a file to read one window.
    """
    with access("read", uri) as (fs, path):
        stream = fs.open(path, "rb", cache_type="blockcache", block_size=2**20)
    if isinstance(stream, AbstractBufferedFile):
        stream.cache.fetcher = partial(_fetch_block, uri, stream.cache.fetcher)
    return cast("IO[bytes]", stream)


@retry_on_outage
def _fetch_block(uri: str, fetch: Callable[[int, int], bytes], start: int, end: int) -> bytes:
    with access("read", uri):
        return fetch(start, end)


@retry_on_outage
def write_bytes(uri: str, data: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    with access("write", uri) as (fs, path):
        if is_local(uri):
            with replacing(Path(path)) as stream:
                stream.write(data)
        else:
            fs.pipe_file(path, data)


@contextmanager
def writing(uri: str) -> Iterator[IO[bytes]]:
    """Opens a file for writing in pieces. Readers see the old content or the new, never a part."""
    with access("write", uri), replacing(Path(uri)) if is_local(uri) else tempfile.NamedTemporaryFile() as stream:
        yield stream
        if not is_local(uri):
            stream.flush()
            _upload(uri, stream.name)


@retry_on_outage
def _upload(uri: str, local: str) -> None:
    with access("write", uri) as (fs, path):
        fs.put_file(local, path)


@retry_on_outage
def write_once(uri: str, data: bytes) -> None:
    """Writes a file unless it exists.

    If several processes try at once, only the first writes it.
    """
    with access("write", uri) as (fs, path):
        try:
            if is_local(uri):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                with FileLock(Path(path).with_name(".lock")):
                    if not fs.exists(path):
                        write_bytes(uri, data)
            else:
                fs.pipe_file(path, data, mode="create")
        except OSError:  # each store refuses in its own way
            if not exists(uri):
                raise


@retry_on_outage
def remove(uri: str) -> None:
    """A file or a folder that satdet named, if it is there."""
    with access("remove", uri) as (fs, path):
        if is_local(uri) and os.path.isdir(path):
            shutil.rmtree(path)
        elif exists(uri):
            for each in fs.find(path):  # `rm` would read the name as a pattern
                fs.rm_file(each)


@retry_on_outage
def move(uri: str, target: str) -> None:
    """Renames a file within its store, replacing the target."""
    with access("write", uri) as (fs, path):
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
    """Refuses a missing bucket. Any other failure shows when the location is used."""
    if is_s3(uri):
        try:
            filesystem(uri)[0].call_s3("head_bucket", Bucket=store_of(uri).removeprefix("s3://"))
        except FileNotFoundError:
            raise InputError(f"The bucket {store_of(uri)} does not exist. Create it, or check the name.") from None
        except Exception:  # a role may be limited to a prefix, and a public bucket needs no keys
            return


def require_writable(uri: str) -> None:
    """Refuses, before any work, a local file that could not be written.

    It leaves nothing behind.
    """
    if is_local(uri):
        folder = next(each for each in Path(uri).parents if os.path.exists(each))
        with access("write", uri), tempfile.TemporaryFile(dir=folder):
            if os.path.isdir(uri):
                raise IsADirectoryError(errno.EISDIR, "It is a folder")


@retry_on_outage
def children(folder: str) -> list[str]:
    """What lies directly in a folder, or nothing if there is no such folder."""
    entries = []
    with access("read", folder) as (fs, path), suppress(FileNotFoundError, NotADirectoryError):
        entries = fs.ls(path, detail=False)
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


@retry_on_outage
def _starting_with(folder: str, prefix: str) -> list[File]:
    # A role may be allowed to read a file and not to list its folder.
    with access("read", folder) as (fs, path), suppress(FileNotFoundError, PermissionError):
        listed = fs.find(path, maxdepth=1, prefix=prefix, detail=True)
        return [remote_file(join(folder, name(key)), info) for key, info in listed.items()]
    return []


@retry_on_outage
def list_files(folder: str) -> list[File]:
    """Every file under a folder, in order, without hidden files and what desktops leave behind."""
    with access("read", folder) as (fs, path):
        if is_local(folder):
            return sorted(walk(folder, frozenset()))
        found = {key[len(path) :].lstrip("/"): info for key, info in fs.find(path, detail=True).items()}
    return [
        remote_file(join(folder, relative), info)
        for relative, info in sorted(found.items())
        if relative and not relative.endswith("/") and not any(map(is_litter, relative.split("/")))
    ]


@retry_on_outage
def matching(pattern: str) -> list[str]:
    """The one place where a name is a pattern."""
    with access("read", pattern) as (fs, path):
        paths = [each for each in sorted(fs.glob(path)) if not is_litter(name(each))]
        return paths if is_local(pattern) else [fs.unstrip_protocol(each) for each in paths]
