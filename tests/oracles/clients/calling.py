"""Serves a scripted model that thinks, calls a tool, and answers once it has the result."""

import json
from contextlib import contextmanager

from scripted import Script, write_model
from servers import serving

ANSWER = "High water is at noon."
# ChatML with Qwen's calls. Each turn of the model's opens with the cue for a call or for an answer.
TEMPLATE = """
{%- macro opening(before) -%}
  <|im_start|>assistant {{ '⟦b⟧' if before | selectattr('role', 'eq', 'tool') | list else '⟦a⟧' }}
{%- endmacro %}
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}
  {{- opening(messages[:loop.index0]) if m.role == 'assistant' else '<|im_start|>' ~ m.role ~ ' ' }}
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
  {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ opening(messages) }}{% endif %}"""
MARKERS = ["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]


@contextmanager
def serving_a_caller(pd, folder, name, arguments, context):
    call = json.dumps({"name": name, "arguments": arguments})
    thought = ["<think>", "A tool will know.", "</think>"]
    scripts = [
        Script(0, [*thought, "<tool_call>", call[:20], call[20:], "</tool_call>", "<|im_end|>"]),
        Script(0, [*thought, ANSWER[:10], ANSWER[10:], "<|im_end|>"]),
    ]
    write_model(folder, TEMPLATE, MARKERS, ["<|im_end|>"], scripts, context=context)
    with serving(pd, folder, "--device", "cpu") as server:
        yield server
