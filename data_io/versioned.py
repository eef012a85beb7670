"""Small files that are read in one call, and replaced only if nobody else has changed them."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from fsspec.asyn import sync

from data_io import storage
from data_io.access import access, is_local, is_s3, retry_on_outage, s3_answer


class Version(NamedTuple):
    """A file's content, and its ETag if it is in S3."""

    data: bytes
    tag: str | None = None


@retry_on_outage
def read(uri: str) -> Version | None:
    with access("read", uri) as (fs, path), suppress(FileNotFoundError, NotADirectoryError):
        return sync(fs.loop, _get_object, fs, path) if is_s3(uri) else Version(fs.cat_file(path))
    return None


async def _get_object(fs: Any, path: str) -> Version:
    """s3fs's own read makes two calls, and drops the ETag."""
    bucket, key, _ = fs.split_path(path)
    answer = await fs._call_s3("get_object", Bucket=bucket, Key=key)
    async with answer["Body"]:
        return Version(await answer["Body"].read(), answer["ETag"])


@retry_on_outage
def swap(uri: str, expected: Version | None, data: bytes) -> Version | None:
    """Writes `data` if the file is still as expected, and returns None if it isn't.

    That is atomic in S3 and on a file system. Other stores have no conditional write.
    """
    with access("write", uri) as (fs, path):
        if is_s3(uri):
            try:
                condition = {"IfMatch": expected.tag} if expected else {"IfNoneMatch": "*"}
                return Version(data, fs.pipe_file(path, data, **condition)["ETag"])
            except OSError as error:
                if s3_answer(error)[0] not in (404, 412):
                    raise
            # A write whose answer was lost is repeated, and then finds its own result.
            return found if (found := read(uri)) and found.data == data else None
        if is_local(uri):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(Path(path).with_name(".lock")) if is_local(uri) else nullcontext():
            if read(uri) != expected:
                return None
            storage.write_bytes(uri, data)
            return Version(data)
