"""Runs open language models on your own hardware.

>>> llm = pd_engine.Llm("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> llm.chat("What is the capital of France?", temperature=0).text
'The capital of France is Paris.'
"""

from ._llm import Llm, Options
from ._reply import Message, Reply, Stream, ToolCall
from .lib._pd import Error, PromptTooLong
from .lib._pd import version as __version__

__all__ = [
    "Error",
    "Llm",
    "Message",
    "Options",
    "PromptTooLong",
    "Reply",
    "Stream",
    "ToolCall",
    "__version__",
]
