"""A proxy that tells winnow what the model is to write next. All else, both ways, passes through as it is."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import scripted


@dataclass
class Turn:
    text: str
    limit: int | None = None  # Of tokens, in place of the agent's.


@dataclass
class Exchange:
    request: str
    status: int
    reply: bytearray = field(default_factory=bytearray)


def call(name, **arguments):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<think>I need a tool.</think><tool_call>{name}{pairs}</tool_call>"


class ScriptedModel(ThreadingHTTPServer):
    """Each request that has tools takes one of `turns`, and an error ends them. Any other gets the answer "Done."."""

    def __init__(self, winnow):
        super().__init__(("127.0.0.1", 0), Handler)
        self.winnow, self.turns, self.exchanges = winnow, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        model, text = self.server, self.rfile.read(int(self.headers["Content-Length"])).decode()
        request = json.loads(text)
        takes_turn = bool(model.turns and request.get("tools")) and "count_tokens" not in self.path
        turn = model.turns[0] if takes_turn else Turn("<think></think>Done.")
        limits = dict.fromkeys(("max_tokens", "max_output_tokens"), turn.limit) if turn.limit else {}
        connection = model.winnow.send(self.path, request | scripted(turn.text) | limits)
        response = connection.getresponse()
        model.exchanges.append(exchange := Exchange(text, response.status))
        del model.turns[: takes_turn if response.status == 200 else None]
        self.send_response(response.status)
        self.send_header("Content-Type", response.headers["Content-Type"])
        self.end_headers()
        while data := response.read1():
            exchange.reply += data
            self.wfile.write(data)
        connection.close()
