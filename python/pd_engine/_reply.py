"""An answer, whole or as it comes."""

import json
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from .lib import _pd

Message = Mapping[str, Any]
"""As in OpenAI's chat API, such as {"role": "user", "content": "Hello"}."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments_json: str  # may be cut short if the reply's finish_reason is "length"

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(json.loads(self.arguments_json))

    def result(self, content: str) -> Message:
        """The message that tells the model what the tool gave."""
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True)
class Reply:
    """`plan`, `timeline`, `notes` and `timings` are as in `pd-engine run --json`."""

    text: str  # without the reasoning and the calls
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    decode_device: str
    plan: list[dict[str, Any]]
    timeline: list[dict[str, float]]
    notes: list[str]
    timings: dict[str, float]

    @property
    def message(self) -> Message:
        """The assistant's turn, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments_json}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message

    def json(self) -> Any:
        """The text as a value, for an answer that was held to a schema."""
        if self.finish_reason == "length":
            raise _pd.Error("the answer was cut short; raise max_tokens or the context")
        return json.loads(self.text)


class Stream:
    """Gives the answer's text in pieces. Closing it, or dropping it, stops the work."""

    def __init__(self, answering: _pd.Answering) -> None:
        self._answering: _pd.Answering | None = answering
        self._polling = threading.Lock()
        self._unread: deque[str] = deque()
        self._texts: dict[str, list[str]] = {"text": [], "reasoning": []}
        self._calls: list[list[str]] = []  # a name, then pieces of the arguments
        self._reply: Reply | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self._wait(whole=False)
        if not self._unread:
            raise StopIteration
        return self._unread.popleft()

    def reply(self) -> Reply:
        """Waits for the end, and gives the whole answer."""
        self._wait(whole=True)
        if self._reply is None:
            raise _pd.Error("the stream was closed before its answer had ended")
        return self._reply

    def close(self) -> None:
        """Any thread may call it."""
        answering, self._answering = self._answering, None
        if answering:
            answering.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, whole: bool) -> None:
        try:
            with self._polling:
                while (whole or not self._unread) and (answering := self._answering):
                    for kind, text in answering.poll():
                        self._take(kind, text)
        except BaseException:
            self.close()
            raise

    def _take(self, kind: str, text: str) -> None:
        if kind in self._texts:
            self._texts[kind].append(text)
        if kind == "text":
            self._unread.append(text)
        elif kind == "call":
            self._calls.append([text])
        elif kind == "arguments":
            self._calls[-1].append(text)
        elif kind == "end" and self._answering:
            self._reply = Reply(
                text="".join(self._texts["text"]),
                reasoning="".join(self._texts["reasoning"]),
                tool_calls=[
                    ToolCall(_pd.new_call_id(), name, "".join(rest)) for name, *rest in self._calls
                ],
                **json.loads(text),
            )
            self.close()
