"""A TCP proxy on loopback that breaks on demand."""

import contextlib
import socket
import threading

SLOW_DOWN = b"HTTP/1.1 503 Slow Down\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


class Proxy:
    """`fault` is None, "refuse", "stall", "503", or "lose answers", where the server does the work unheard."""

    def __init__(self, url=None):
        self.target, self.fault, self.sockets = url, None, set()
        # Counted if they are HTTP in the clear.
        self.requests = 0
        self.stalled = 0
        # A stall holds up only data that has these bytes.
        self.stalls_at = b""
        self.changed = threading.Condition()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def set_fault(self, fault):
        with self.changed:
            self.fault = fault
            self.changed.notify_all()

    def cut(self, sockets=None):
        for connection in list(sockets or self.sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.set_fault(None)
        self.cut([self.listener, *self.sockets])
        self.listener.close()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.serve, args=[self.listener.accept()[0]], daemon=True).start()

    def serve(self, client):
        port = int(self.target.rpartition(":")[2])
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
            pair = {client, server}
            self.sockets |= pair
            answers = threading.Thread(target=self.relay, args=[server, client, True], daemon=True)
            answers.start()
            self.relay(client, server, False)
            answers.join()
            self.sockets -= pair

    def relay(self, source, sink, is_answer):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                with self.changed:
                    if self.stalls_at in data:
                        self.stalled += self.fault == "stall"
                        self.changed.wait_for(lambda: self.fault != "stall")
                    self.requests += data.count(b" HTTP/1.1\r\n")
                if self.fault == "503" and not is_answer:
                    source.sendall(SLOW_DOWN)
                    break
                if self.fault == "refuse" or (self.fault == "lose answers" and is_answer):
                    break
                sink.sendall(data)
        self.cut([source, sink])
