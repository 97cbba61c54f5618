"""Plays the part of StarCraft II's executable: pysc2 launches it, and it speaks the game's protocol on loopback.

The agent wins every game at loop 200, and has as many minerals as loops have passed. Requests are logged in `SC2PATH`.
"""

import base64
import hashlib
import json
import os
import socket
import sys
from pathlib import Path

LAST_LOOP = 200
_WEBSOCKET_KEY = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455.


def install(folder):
    """Lays out an installation with one map, for `SC2PATH`."""
    binary, map_file = folder / "Versions/Base75689/SC2_x64", folder / "Maps/Melee/Simple64.SC2Map"
    for path in (binary, map_file):
        path.parent.mkdir(parents=True)
    map_file.write_text("a map")
    binary.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m {__name__} "$@"\n')
    binary.chmod(0o755)
    return folder


def launched(folder):
    """The requests that each process has had, by its id."""
    return {int(log.stem): list(map(json.loads, log.read_text().splitlines())) for log in folder.glob("*.jsonl")}


def _accept(port):
    with socket.create_server(("127.0.0.1", port)) as server:
        stream = server.accept()[0].makefile("rwb")
    headers = dict(line.strip().partition(b": ")[::2] for line in iter(stream.readline, b"\r\n"))
    answer = base64.b64encode(hashlib.sha1(headers[b"Sec-WebSocket-Key"] + _WEBSOCKET_KEY).digest())
    stream.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
    stream.write(b"Sec-WebSocket-Accept: " + answer + b"\r\n\r\n")
    stream.flush()
    return stream


def _frames(stream):
    while (head := stream.read(2)) and head[0] != 0x88:  # Until the closing frame.
        size = head[1] & 0x7F
        size = int.from_bytes(stream.read(2)) if size == 126 else size
        mask = stream.read(4)
        yield bytes(byte ^ mask[i % 4] for i, byte in enumerate(stream.read(size)))


def _serve(stream, log):
    from google.protobuf.json_format import MessageToDict
    from s2clientprotocol import sc2api_pb2 as api

    from tests.thought_sc2.source_game import messages

    loop, status = 0, api.launched
    for frame in _frames(stream):
        request = api.Request.FromString(frame)
        kind, answer = request.WhichOneof("request"), {}
        print(json.dumps(MessageToDict(request, preserving_proto_field_name=True)), file=log, flush=True)
        if kind == "quit":
            return
        if kind == "create_game":
            loop, status = 0, api.init_game
        elif kind == "join_game":
            status = api.in_game
        elif kind == "game_info":
            answer = messages.game_info()
        elif kind == "step":
            loop += request.step.count
        elif kind == "observation":
            answer = api.ResponseObservation(observation=messages.observation(minerals=loop))
            answer.observation.game_loop = loop
            if loop >= LAST_LOOP:
                status = api.ended
                answer.player_result.add(player_id=1, result=api.Victory)
        elif kind == "save_replay":
            answer = {"data": b"a replay"}
        response = api.Response(id=request.id, status=status)
        getattr(response, kind).SetInParent()
        getattr(response, kind).MergeFrom(getattr(api.Response(**{kind: answer}), kind))
        data = response.SerializeToString()
        stream.write(b"\x82\x7f" + len(data).to_bytes(8) + data)
        stream.flush()


if __name__ == "__main__":
    with Path(os.environ["SC2PATH"], f"{os.getpid()}.jsonl").open("w") as log:
        _serve(_accept(int(sys.argv[sys.argv.index("-port") + 1])), log)
