"""Keeps a small pack in memory from the commit to the push, which then starts no sandbox.

The gate verifies and scans such a pack like any other.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

from runtime.execution.git.cache import PreparedPack, RepositoryCache
from runtime.execution.workspace.checkout import Checkout

_MAX_PACK_SIZE = 1 << 20
_MAX_PACK_COUNT = 16
"""For each repository."""


@dataclass
class PackSource:
    """The publish gate's `ObjectSource` for `checkout`."""

    checkout: Checkout
    cache: RepositoryCache
    _is_small: bool = False
    """The last pack from `checkout` was within `_MAX_PACK_SIZE`."""

    async def prepare_pack(self, head: str, known: Sequence[str]) -> None:
        """Keep the pack for the next `write_pack` of the branch, if the work that the gate last read was small."""
        if not self._is_small:
            return
        await self.write_pack(head, known, file := io.BytesIO())
        if self._is_small:
            packs = self.cache.prepared_packs
            packs[self.checkout.branch] = PreparedPack(head, tuple(known), file.getvalue())
            if len(packs) > _MAX_PACK_COUNT:
                del packs[next(iter(packs))]

    async def write_pack(self, head: str, known: Sequence[str], file: BinaryIO) -> None:
        pack = self.cache.prepared_packs.pop(self.checkout.branch, None)
        if pack and (pack.head, pack.known) == (head, tuple(known)):
            file.write(pack.data)
        else:
            await self.checkout.write_pack(head, known, file)
        self._is_small = file.tell() <= _MAX_PACK_SIZE

    async def write_lfs_object(self, oid: str, file: BinaryIO) -> None:
        await self.checkout.write_lfs_object(oid, file)
