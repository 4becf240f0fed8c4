"""Connections as TCP gives them: in order and without gaps, however late, until one end is gone."""

from collections import deque

import msgspec

_RETRANSMIT_S = 0.2
_LOCAL_S = 5e-5
_encode = msgspec.msgpack.Encoder().encode


class End:
    """Messages really are encoded, so that the two sides share no object."""

    def __init__(self, host, process, decoder, on_message, on_close):
        self.host = host
        self.open = process.alive
        self.peer = None
        self._process = process
        self._decoder = decoder
        self._on_message, self._on_close = on_message, on_close
        self._outgoing = []  # None closes
        self._inbox = deque()
        self._flying = self._stalled = False
        if self.open:
            process.ends[self] = None

    def join(self, peer):
        self.peer, peer.peer = peer, self
        return self

    def send(self, message):
        if self.open:
            self._push(_encode(message))

    def close(self, noticed=True):
        """What a stalled connection has not delivered may still arrive, long after this."""
        if self.open:
            self.open = False
            del self._process.ends[self]
            if not noticed or (self._stalled and self.host.world.chance(0.5)):
                self._outgoing.clear()
            if noticed:
                self._push(None)

    def _push(self, data):
        self._outgoing.append(data)
        if not self._flying:
            self._flying = True
            world, network = self.host.world, self.host.cluster.network
            delay = _LOCAL_S if self.host is self.peer.host else network.delay
            world.after(delay * (1 + world.random.random() / 2), self._carry)

    def _carry(self):
        host, peer, network = self.host, self.peer, self.host.cluster.network
        self._stalled = host is not peer.host and (
            not network.reaches(host.id, peer.host.id) or host.world.chance(network.loss)
        )
        if self._stalled and self._outgoing:
            host.world.after(_RETRANSMIT_S, self._carry)
            return
        batch, self._outgoing, self._flying = self._outgoing, [], False
        if peer.open:
            peer._inbox += batch
            peer._process.soon(peer._read)
        elif batch and batch[-1] is not None and peer.host.powered:
            peer._push(None)

    def _read(self):
        while self._inbox and self.open:
            if (data := self._inbox.popleft()) is not None:
                self._on_message(self, self._decoder.decode(data))
            else:
                self.close()
                self._on_close(self)
