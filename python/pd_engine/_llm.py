"""A loaded model."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from ._reply import Message, Reply, Stream
from .lib import _pd


class Options(TypedDict, total=False):
    """Each means what the server's field of that name does. None leaves the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    cache_salt: str | None
    # The rest are for a chat.
    schema: Mapping[str, Any] | type | None  # a JSON schema, or a Pydantic model
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    enable_thinking: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None


_OPTIONS = list(Options.__annotations__)


def _request(given: Mapping[str, Any], known: Sequence[str], **fields: Any) -> str:
    for name, value in given.items():
        if name not in known:
            raise TypeError(f"{name!r} is not an option here; use {', '.join(known)}")
        if name == "schema" and value is not None:
            schema = getattr(value, "model_json_schema", lambda plain=value: plain)()
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": schema},
            }
        elif value is not None:
            fields[name] = value
    return json.dumps(fields, allow_nan=False, default=_plain)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"a request cannot hold {type(value).__name__}")


class Llm:
    """A model on its devices. Calls from several threads are batched.

    `model` is a hub id, which is downloaded if need be, a folder or a GGUF file. Each keyword means
    what the command's flag of that name does. `on_download` gets a file's name, and the bytes
    done and in all.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        prefill: str | None = None,
        decode: str | None = None,
        weights: str = "auto",
        context: int | None = None,
        threads: int | None = None,
        draft: str = "auto",
        draft_device: str = "auto",
        gpu_memory: int | None = None,
        kv: str = "f16",
        cache_dir: str | os.PathLike[str] = "",
        cache_dir_size: int | None = None,
        peers: Sequence[str] = (),
        peer_key: str | None = None,
        allow_coarser_peer: bool = False,
        chat_template: str | os.PathLike[str] = "",
        random_weights: bool = False,
        on_download: Callable[[str, int, int], object] = lambda *_: None,
    ) -> None:
        options = _pd.LoadOptions()
        options.prefill, options.decode = prefill or device, decode or device
        options.weights, options.random_weights = weights, random_weights
        options.context, options.threads = context or 0, threads or 0
        options.draft, options.draft_device = draft, draft_device
        options.gpu_memory, options.kv = gpu_memory, kv
        options.cache_dir, options.cache_dir_size = os.fspath(cache_dir), cache_dir_size
        options.peers = [peers] if isinstance(peers, str) else list(peers)
        options.peer_key = os.environ.get("PD_PEER_KEY", "") if peer_key is None else peer_key
        options.allow_coarser_peer = allow_coarser_peer
        options.chat_template = os.fspath(chat_template)
        self._process = os.getpid()
        self._loaded: _pd.Loaded | None = _pd.Loaded(os.fspath(model), options, on_download)
        while line := self._loaded.next_warning():
            warnings.warn(line, RuntimeWarning, stacklevel=2)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._engine().context()

    def chat(self, messages: str | Sequence[Message], **options: Unpack[Options]) -> Reply:
        """The assistant's next turn. A string is one message from the user."""
        return self.stream(messages, **options).reply()

    def stream(self, messages: str | Sequence[Message], **options: Unpack[Options]) -> Stream:
        """As `chat`, with the text in pieces as it is written."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return Stream(self._engine().start(_request(options, _OPTIONS, messages=list(turns))))

    def generate(self, prompt: str, **options: Unpack[Options]) -> Reply:
        """Continues a text, without the chat template."""
        if not isinstance(prompt, str):
            raise TypeError("the prompt must be a string")
        known = _OPTIONS[: _OPTIONS.index("schema")]
        request = _request(options, known, prompt=prompt, max_tokens=-1)
        return Stream(self._engine().start(request)).reply()

    def embed(self, texts: Sequence[str], *, dimensions: int | None = None) -> list[list[float]]:
        """A vector for each text, from an embedding model. A lone string counts as one text."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        at_once = 2048  # the most that one request takes
        vectors = []
        for first in range(0, len(texts), at_once):
            request = {"input": texts[first : first + at_once], "dimensions": dimensions}
            vectors += self._engine().embed(json.dumps(request))
        return vectors

    def close(self) -> None:
        """Frees the model's memory, once any answers that are under way have ended."""
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _engine(self) -> _pd.Loaded:
        if self._loaded is None:
            raise _pd.Error("the model has been closed")
        if self._process != os.getpid():
            raise _pd.Error("a model does not survive a fork; load it in the process that uses it")
        return self._loaded
