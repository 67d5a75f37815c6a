from collections.abc import Callable

version: str

class Error(RuntimeError): ...
class PromptTooLong(Error): ...

class LoadOptions:
    prefill: str
    decode: str
    weights: str
    context: int
    threads: int
    peers: list[str]
    peer_key: str
    allow_coarser_peer: bool
    chat_template: str
    random_weights: bool
    draft: str
    draft_device: str
    gpu_memory: int | None
    kv: str
    cache_dir: str
    cache_dir_size: int | None

class Answering:
    def poll(self) -> list[tuple[str, str]]: ...
    def cancel(self) -> None: ...

class Loaded:
    def __init__(
        self, model: str, options: LoadOptions, on_download: Callable[[str, int, int], object], /
    ) -> None: ...
    def context(self) -> int: ...
    def next_warning(self) -> str | None: ...
    def start(self, request: str, /) -> Answering: ...
    def embed(self, request: str, /) -> list[list[float]]: ...

def new_call_id() -> str: ...
