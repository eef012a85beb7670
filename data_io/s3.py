"""s3fs, for roles that may list only a prefix."""

from __future__ import annotations

from typing import Any

from s3fs import S3FileSystem


class S3(S3FileSystem):  # type: ignore[misc]
    async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
        """S3 answers 403 for a missing key to a role that may not list the whole bucket."""
        try:
            return await super()._call_s3(method, *arguments, **options)
        except PermissionError:
            if method not in ("head_object", "get_object"):
                raise
            key = options["Key"]
            listing = await super()._call_s3("list_objects_v2", Bucket=options["Bucket"], Prefix=key, MaxKeys=1)
            if [each["Key"] for each in listing.get("Contents", ())] == [key]:
                raise
            raise FileNotFoundError(key) from None


# A program that changes its keys clears s3fs's instances, and that must reach these too.
S3._cache = S3FileSystem._cache
