"""An in-memory client that has every port, including those that the `memory` kind has no use for."""

from runtime.testing.memory import MemoryClient


class IdentityPorts:
    async def list_label_ids(self):
        return await self._send_request("list_label_ids", lambda: {name: [name] for name in self.board.known_labels})

    async def get_board_uid(self):
        return await self._send_request("get_board_uid", lambda: "board")


class CompleteClient(IdentityPorts, MemoryClient):
    pass
