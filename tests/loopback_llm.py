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
        system = self.body["system"] if self.provider == "anthropic" else self.body["messages"][0]["content"]
        return system if isinstance(system, str) else "".join(block["text"] for block in system)

    @property
    def output_limit(self):
        return self.body.get("max_completion_tokens") or self.body["max_tokens"]

    @property
    def user(self):
        return self.body["messages"][-1]["content"]


@dataclass
class Completion:
    text: str
    cut_off: bool = False
    tokens: tuple[int, int] | None = (1000, 200)  # input, cached ones included, and output
    cached_tokens: int = 0
    written_tokens: int = 0  # to the cache
    refused: bool = False
    torn: bool = False  # the response breaks off in the middle


@dataclass
class Raw:
    status: int
    body: str
    content_type: str = "application/json"


def failure(status, message):
    return Raw(status, json.dumps({"type": "error", "error": {"type": "error", "message": message}}))


class LoopbackLlm:
    """`script(request)` returns the reply's text, a Completion, a Raw response, or None to hang up.

    `models` are the names that it lists, or a Raw response to that request. With None it has no such route.
    """

    def __init__(self, script, *, models=None, streams=True):
        self.script = script
        self.models = models
        self.streams = streams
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
    def do_GET(self):
        models = self.server.llm.models
        if isinstance(models, list) and self.path.startswith("/v1/models"):
            models = Raw(200, json.dumps({"object": "list", "data": [{"id": name} for name in models]}))
        self._send(models if isinstance(models, Raw) else failure(404, "no such path"))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["X-Api-Key"] or self.headers.get("Authorization", "").removeprefix("Bearer ")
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
            answer = _encode(answer, request, streamed=self.server.llm.streams and body.get("stream"))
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


def _encode(completion, request, streamed):
    encode, split = (_chat_completion, _chunks) if request.provider == "openai" else (_message, _events)
    whole = {"id": "1", "model": request.body["model"], **encode(completion)}
    if not streamed:
        return Raw(200, json.dumps(whole)[: 40 if completion.torn else None])
    events = list(split(whole, request))
    return Raw(200, "".join(events[: -3 if completion.torn else None]), "text/event-stream")


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _chunks(whole, request):
    def chunk(choices, usage=None):
        fields = {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(whole | fields)}\n\n"

    [choice] = whole["choices"]
    for half in _halves(choice["message"]["content"] or ""):
        yield chunk([{"index": 0, "delta": {"role": "assistant", "content": half}, "finish_reason": None}])
    yield chunk([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}])
    yield chunk([], whole["usage"] if request.body.get("stream_options", {}).get("include_usage") else None)
    yield "data: [DONE]\n\n"


def _events(whole, _request):
    def event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    usage = whole["usage"]
    start = {"content": [], "stop_reason": None, "usage": usage and usage | {"output_tokens": 1}}
    yield event("message_start", message=whole | start)
    for index, block in enumerate(whole["content"]):
        kind = block["type"]
        yield event("content_block_start", index=index, content_block=block | {kind: ""})
        for half in _halves(block[kind]):
            yield event("content_block_delta", index=index, delta={"type": f"{kind}_delta", kind: half})
        yield event("content_block_stop", index=index)
    total = usage and {"output_tokens": usage["output_tokens"]}
    yield event("message_delta", delta={"stop_reason": whole["stop_reason"]}, usage=total)
    yield event("message_stop")


def _chat_completion(completion):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": completion.text or None},
        "finish_reason": "length"
        if completion.cut_off
        else "content_filter"
        if completion.refused
        else "stop",
    }
    usage = completion.tokens and {
        "prompt_tokens": completion.tokens[0],
        "completion_tokens": completion.tokens[1],
        "total_tokens": sum(completion.tokens),
        "prompt_tokens_details": {
            "cached_tokens": completion.cached_tokens,
            "cache_write_tokens": completion.written_tokens,
        },
    }
    return {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


def _message(completion):
    thinking = {"type": "thinking", "thinking": "Let me see.", "signature": ""}
    usage = completion.tokens and {
        "input_tokens": completion.tokens[0] - completion.cached_tokens - completion.written_tokens,
        "cache_creation_input_tokens": completion.written_tokens,
        "cache_read_input_tokens": completion.cached_tokens,
        "output_tokens": completion.tokens[1],
    }
    return {
        "type": "message",
        "role": "assistant",
        "content": [thinking, {"type": "text", "text": completion.text}] if completion.text else [thinking],
        "stop_reason": "max_tokens"
        if completion.cut_off
        else "refusal"
        if completion.refused
        else "end_turn",
        "usage": usage,
    }
