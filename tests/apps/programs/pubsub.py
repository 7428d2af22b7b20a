"""pubsub.py publish|subscribe ENDPOINT COUNT: a ZeroMQ feed of COUNT messages on each of two topics.

The publisher starts when the subscriber tells it to, and stays. The subscriber has a socket for
one topic and a socket for both, checks every message, and prints the number of bytes in them.
"""

import random
import signal
import sys

import zmq

TOPICS = (b"quotes", b"trades")
# The publisher is at most two of these ahead. A backlog beyond the ring would go through the kernel.
STRIDE = 20


def message(topic: bytes, number: int) -> list[bytes]:
    source = random.Random(b"%s%d" % (topic, number))
    return [topic, b"%d" % number, source.randbytes(source.randrange(1 << source.randrange(17)))]


def publish(context: zmq.Context, endpoint: str, count: int) -> None:
    publisher = context.socket(zmq.PUB)
    # PUB drops what exceeds the high-water mark.
    publisher.sndhwm = 0
    publisher.bind(endpoint)
    # It also drops what it sends before a subscription arrives, so it greets until it is answered.
    control = context.socket(zmq.PULL)
    control.bind(control_endpoint(endpoint))
    while not control.poll(100):
        publisher.send_multipart([TOPICS[0], b"hello"])
    for number in range(count):
        if number and number % STRIDE == 0:
            control.recv()
        for topic in TOPICS:
            publisher.send_multipart(message(topic, number))
    signal.pause()


def control_endpoint(endpoint: str) -> str:
    address, port = endpoint.rsplit(":", 1)
    return f"{address}:{int(port) + 1}"


def expect(subscriber: zmq.Socket, wanted: list[bytes]) -> int:
    while (got := subscriber.recv_multipart())[1] == b"hello":
        pass
    if got != wanted:
        raise ValueError(f"got {got[:2]}, wanted {wanted[:2]}, or their bodies differ")
    return sum(map(len, got))


def subscribe(context: zmq.Context, endpoint: str, count: int) -> None:
    one, both = context.socket(zmq.SUB), context.socket(zmq.SUB)
    for subscriber, prefix in ((one, TOPICS[0]), (both, b"")):
        subscriber.subscribe(prefix)
        subscriber.connect(endpoint)
        subscriber.poll()
    control = context.socket(zmq.PUSH)
    control.connect(control_endpoint(endpoint))
    control.send(b"")
    moved = 0
    for number in range(count):
        first, second = (message(topic, number) for topic in TOPICS)
        moved += expect(one, first) + expect(both, first) + expect(both, second)
        if (number + 1) % STRIDE == 0:
            control.send(b"")
    print(moved)


{"publish": publish, "subscribe": subscribe}[sys.argv[1]](zmq.Context(), sys.argv[2], int(sys.argv[3]))
