"""TensorRT's timing and kernel caches, in the user's cache folder. Losing one costs only time."""

import hashlib
import logging
import tempfile
import zlib
from pathlib import Path

from ...format.folder import cache_folder

logger = logging.getLogger("serrate.tensorrt")


class CacheFile:
    def __init__(self, kind: str, *key: object) -> None:
        name = f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
        self.path = cache_folder() / "tensorrt" / name
        self._checksum = b""

    def read(self) -> bytes:
        """Empty if the file is missing or damaged: TensorRT trusts what it is given."""
        try:
            data = self.path.read_bytes()
        except OSError:
            return b""
        if data[:4] != _checksum(data[4:]):
            return b""
        self._checksum = data[:4]
        return data[4:]

    def write(self, data: bytes) -> None:
        if (checksum := _checksum(data)) == self._checksum:
            return
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Other processes may be reading it.
            with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
                partial = Path(scratch, "partial")
                partial.write_bytes(checksum + data)
                partial.replace(self.path)
        except OSError as error:
            logger.debug("cannot write the cache %r: %s", str(self.path), error)
        self._checksum = checksum


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
