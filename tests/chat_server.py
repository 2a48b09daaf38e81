"""A scripted chat endpoint on loopback."""

import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

KEY = "sk-secret-0123456789"
_OPENINGS = {"This checks": "greeting", "Choose": "plan", "Write": "rules", "Score": "review"}


@dataclass
class Http:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def says(content, finish_reason="stop", **message):
    text = content if content is None or isinstance(content, str | list) else json.dumps(content)
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    return Http(200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}})


@dataclass
class Calls:
    """Tool calls, sent natively to a request that has `tools`, and as JSON to any other."""

    calls: tuple
    thought: str

    def reply_to(self, request):
        if "tools" not in request:
            replies = [
                {"thought": self.thought, "call": {"tool": name, "arguments": arguments}}
                for name, arguments in self.calls
            ]
            return says("\n".join(map(json.dumps, replies)))
        native = [
            {"id": f"call_{len(request['messages'])}_{n}", "type": "function"}
            | {"function": {"name": name, "arguments": json.dumps(arguments)}}
            for n, (name, arguments) in enumerate(self.calls)
        ]
        return says(self.thought or None, "tool_calls", tool_calls=native)


def calls(*each, thought=""):
    """Each is (tool's name, arguments)."""
    return Calls(each, thought)


def error(status, message, **headers):
    return Http(status, {"error": {"message": message}}, headers)


def rules(*entries, retire=()):
    """Each entry is a condition, or the fields of a change."""
    return {
        "analysis": "Scripted.",
        "rules": [
            {"id": "new", "parent": "none", "kind": "noisy", "label": f"Label {n}", "why": f"Why {n}."}
            | ({"when": entry} if isinstance(entry, str) else entry)
            for n, entry in enumerate(entries, 1)
        ],
        "retire": list(retire),
    }


def prompt_of(request):
    return request["messages"][-1]["content"]


def purpose_of(request):
    if "tools" in request or '"call": {"tool"' in request["messages"][0]["content"]:
        return "tools"
    # A system message may have been merged in before the opening.
    paragraphs = prompt_of(request).split("\n\n")
    return next(
        name for text in paragraphs for opening, name in _OPENINGS.items() if text.startswith(opening)
    )


def last_results(request):
    """The text of each result of the latest tool calls, in either mode."""
    if "tools" not in request:
        return re.split(r"(?:\A|\n\n)Result of .+:\n", prompt_of(request))[1:]
    latest = takewhile(lambda message: message["role"] == "tool", reversed(request["messages"]))
    return [message["content"] for message in latest][::-1]


def _flaw_in(messages):
    """What OpenAI, or a strict chat template, would refuse."""
    awaited, previous = [], None
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in awaited:
                return "A message with role 'tool' must be a response to a message with 'tool_calls'."
            awaited.remove(message["tool_call_id"])
        elif awaited:
            break
        elif message["role"] == previous:
            return "Conversation roles must alternate user/assistant/user/assistant/..."
        else:
            awaited = [call["id"] for call in message.get("tool_calls", [])]
        previous = message["role"]
    return f"The following tool_call_ids did not have response messages: {awaited}" if awaited else None


def pairs_in(request):
    """The cells of each pair's line in a review."""
    return [line.split(" | ") for line in prompt_of(request).splitlines() if re.match(r"\d+ \| ", line)]


def choosing(*preferred):
    def plan(request):
        offered = prompt_of(request).partition("\n\n")[0]
        action = next(action for action in preferred if f"\n{action}:" in offered)
        views = ("confidence", "rules", "history", "decision")
        return {view: {"reason": f"The {view} view.", "action": action} for view in views}

    return plan


def scoring(score):
    return lambda request: {
        "reviews": [
            {"pair": int(cells[0]), "reason": "So it seems.", "score": score(cells)}
            for cells in pairs_in(request)
        ]
    }


class ChatServer:
    """A reply is text, JSON, `calls`, `Http`, or a function of the request that gives one.

    Replies in `queue` go first; then those of `script`, by purpose, where a list's last entry repeats.
    Unless `native_tools`, a request with `tools` is refused as Ollama does, and uses up no reply.
    """

    def __init__(self):
        self.requests, self.keys, self.queue = [], [], []
        self.script = {
            "greeting": {"ready": True},
            "plan": choosing("training", "confidence_reflection"),
            "rules": rules("loss_mean > p90"),
            "review": scoring(lambda _: 0.5),
            "tools": calls(("finish", {})),
        }
        self.native_tools = True
        # Why requests were refused as ill-formed. A client may get round that, so tests can look here.
        self.flaws = []
        self.released = threading.Event()
        self._lock = threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.chat = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self._http.shutdown()
        self._http.server_close()

    def asked(self, purpose):
        return [request for request in self.requests if purpose_of(request) == purpose]

    def answer(self, request, key):
        with self._lock:
            self.requests.append(request)
            self.keys.append(key)
            if "tools" in request and not self.native_tools:
                return error(400, f"registry.ollama.ai/library/{request['model']} does not support tools")
            if flaw := _flaw_in(request["messages"]):
                self.flaws.append(flaw)
                return error(400, flaw)
            reply = self.queue.pop(0) if self.queue else self.script[purpose_of(request)]
            if isinstance(reply, list):
                reply = reply.pop(0) if len(reply) > 1 else reply[0]
        reply = reply(request) if callable(reply) else reply
        reply = reply.reply_to(request) if isinstance(reply, Calls) else reply
        return reply if isinstance(reply, Http) else says(reply)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = Http(404, "no such page")
        if self.path == "/v1/chat/completions":
            reply = self.server.chat.answer(request, self.headers["Authorization"])
        body = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body), "retry-after-ms": 1}
        if "Retry-After" in reply.headers:
            del headers["retry-after-ms"]
        try:
            self.send_response(reply.status)
            for name, value in (headers | reply.headers).items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            pass  # The client timed out, as the test meant it to.

    def log_message(self, *_):
        pass
