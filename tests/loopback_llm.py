"""A scripted LLM server on 127.0.0.1 that speaks Chat Completions and Anthropic's Messages."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    provider: str
    key: str
    body: dict

    @property
    def system(self):
        return self.body["system"] if self.provider == "anthropic" else self.body["messages"][0]["content"]

    @property
    def user(self):
        return self.body["messages"][-1]["content"]


@dataclass
class Completion:
    text: str
    cut_off: bool = False
    tokens: tuple[int, int] | None = (1000, 200)  # input, cached ones included, and output
    cached_tokens: int = 0


@dataclass
class Raw:
    status: int
    body: str
    content_type: str = "application/json"


def failure(status, message):
    return Raw(status, json.dumps({"type": "error", "error": {"type": "error", "message": message}}))


class LoopbackLlm:
    """`script(request)` returns the reply's text, a Completion, a Raw response, or None to hang up."""

    def __init__(self, script):
        self.script = script
        self.requests = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.llm = self
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))

    def api_base(self, provider="openai"):
        return f"http://127.0.0.1:{self._server.server_port}{'/v1' if provider == 'openai' else ''}"

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["X-Api-Key"] or self.headers["Authorization"].removeprefix("Bearer ")
        if self.path == "/v1/chat/completions":
            request = Request("openai", key, body)
        elif self.path == "/v1/messages":
            request = Request("anthropic", key, body)
        else:
            return self._send(failure(404, "no such path"))
        self.server.llm.requests.append(request)
        answer = self.server.llm.script(request)
        if isinstance(answer, str):
            answer = Completion(answer)
        if isinstance(answer, Completion):
            encode = _chat_completion if request.provider == "openai" else _message
            answer = Raw(200, json.dumps({"id": "1", "model": body["model"], **encode(answer)}))
        if answer is not None:
            self._send(answer)

    def _send(self, raw):
        payload = raw.body.encode()
        self.send_response(raw.status)
        self.send_header("Content-Type", raw.content_type)
        self.send_header("Content-Length", str(len(payload)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass


def _chat_completion(completion):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": completion.text or None},
        "finish_reason": "length" if completion.cut_off else "stop",
    }
    usage = completion.tokens and {
        "prompt_tokens": completion.tokens[0],
        "completion_tokens": completion.tokens[1],
        "total_tokens": sum(completion.tokens),
        "prompt_tokens_details": {"cached_tokens": completion.cached_tokens},
    }
    return {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


def _message(completion):
    thinking = {"type": "thinking", "thinking": "Let me see.", "signature": ""}
    usage = completion.tokens and {
        "input_tokens": completion.tokens[0] - completion.cached_tokens,
        "cache_read_input_tokens": completion.cached_tokens,
        "output_tokens": completion.tokens[1],
    }
    return {
        "type": "message",
        "role": "assistant",
        "content": [thinking, {"type": "text", "text": completion.text}] if completion.text else [thinking],
        "stop_reason": "max_tokens" if completion.cut_off else "end_turn",
        "usage": usage,
    }
