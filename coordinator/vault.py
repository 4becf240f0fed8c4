"""Jobs' environments are stored once each, and sealed."""

import hashlib
from functools import lru_cache

from ..protocol.sealing import Sealer, derive


class Vault:
    def __init__(self, key: bytes) -> None:
        self._sealer = Sealer(key, "environment")
        self._digest_key = derive(key, "environment digest")
        self.seal = lru_cache(maxsize=16)(self._seal)
        self.open = lru_cache(maxsize=64)(self._sealer.open)

    def _seal(self, environment: bytes) -> tuple[bytes, bytes]:
        """A keyed digest, which lets nobody test a guess, and the sealed form."""
        digest = hashlib.blake2b(environment, digest_size=16, key=self._digest_key).digest()
        return digest, self._sealer.seal(environment)
