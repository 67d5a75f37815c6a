"""One conversation in each of the three chat protocols, as a plain HTTP client holds it."""

import json
from dataclasses import dataclass, field


@dataclass
class Reply:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # of a name and its arguments
    ids: list = field(default_factory=list, compare=False)
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)

    def add_call(self, identifier, name, arguments):
        self.ids.append(identifier)
        self.calls.append((name, arguments))


class Conversation:
    """`tools` are functions' definitions. Each reply joins the history as it came."""

    def __init__(self, server, tools, **options):
        self.server, self.tools, self.options, self.history = server, tools, options, []

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def rename_calls(self, reply, ids):
        for old, new in zip(reply.ids, ids, strict=False):
            self.history = json.loads(json.dumps(self.history).replace(old, new))
        reply.ids = ids[: len(reply.ids)]

    def post(self, **options):
        body = {"model": "any", self.limit: 1000} | self.body() | self.options | options
        response = self.server.http.post(self.route, json=body, timeout=60)
        assert response.status_code == 200, response.text
        return response

    def count(self, **options):
        """The tokens of the next prompt, and how many of them come from the cache."""
        return self.tokens(self.post(**options, **{self.limit: 1}).json()["usage"])

    def reply(self, stream=False):
        response = self.post(stream=stream)
        events = [json.loads(x[6:]) for x in response.text.split("\n") if x[:7] == "data: {"]
        whole = self.joined(events) if stream else response.json()
        reply = self.take(whole)
        reply.prompt_tokens, reply.cached_tokens = self.tokens(whole["usage"])
        return reply


class Chat(Conversation):
    route, limit = "/v1/chat/completions", "max_tokens"

    def body(self):
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        usage = {"include_usage": True}
        return dict(messages=self.history, tools=tools, stream_options=usage)

    def prompt_ids(self):
        return self.server.http.post("/tokenize", json=self.body() | self.options).json()["tokens"]

    def joined(self, events):
        message, calls = {"role": "assistant"}, {}
        for choice in (choice for event in events for choice in event["choices"]):
            for key in "content", "reasoning_content":
                if piece := choice["delta"].get(key):
                    message[key] = message.get(key, "") + piece
            for call in choice["delta"].get("tool_calls", []):
                if (known := calls.setdefault(call.pop("index"), call)) is not call:
                    known["function"]["arguments"] += call["function"]["arguments"]
        message |= {"tool_calls": list(calls.values())} if calls else {}
        return {"choices": [choice | {"message": message}], "usage": events[-1]["usage"]}

    def take(self, whole):
        [choice] = whole["choices"]
        message = choice["message"]
        self.history.append(message)
        reply = Reply(message.get("reasoning_content") or "", message.get("content") or "")
        for call in message.get("tool_calls", []):
            function = call["function"]
            reply.add_call(call["id"], function["name"], json.loads(function["arguments"]))
        assert choice["finish_reason"] == ("tool_calls" if reply.calls else "stop"), reply
        return reply

    def tokens(self, usage):
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    def give(self, results):
        for identifier, text in results.items():
            self.history.append({"role": "tool", "tool_call_id": identifier, "content": text})


class Messages(Conversation):
    route, limit = "/v1/messages", "max_tokens"

    def body(self):
        tools = [
            dict(name=one["name"], description=one["description"], input_schema=one["parameters"])
            for one in self.tools
        ]
        return dict(messages=self.history, tools=tools)

    def joined(self, events):
        whole = events[0]["message"]
        for event in events:
            if event["type"] == "content_block_start":
                whole["content"].append(event["content_block"])
            elif event["type"] == "content_block_delta":
                block = whole["content"][event["index"]]
                for key in event["delta"].keys() - {"type"}:
                    block[key] = block.get(key, "") + event["delta"][key]
            elif event["type"] == "message_delta":
                whole |= event["delta"] | {"usage": whole["usage"] | event["usage"]}
        for block in whole["content"]:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
        return whole

    def take(self, whole):
        self.history.append({"role": "assistant", "content": whole["content"]})
        reply = Reply()
        for block in whole["content"]:
            reply.reasoning += block.get("thinking", "")
            reply.text += block.get("text", "")
            if block["type"] == "tool_use":
                reply.add_call(block["id"], block["name"], block["input"])
        assert whole["stop_reason"] == ("tool_use" if reply.calls else "end_turn"), reply
        return reply

    def tokens(self, usage):
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached, cached

    def give(self, results):
        self.say([dict(type="tool_result", tool_use_id=i, content=x) for i, x in results.items()])


class Responses(Conversation):
    route, limit = "/v1/responses", "max_output_tokens"

    def body(self):
        tools = [{"type": "function", **tool} for tool in self.tools]
        return dict(input=self.history, tools=tools)

    def joined(self, events):
        whole = events[-1]["response"]
        for index, item in enumerate(whole["output"]):
            deltas = [one.get("delta", "") for one in events if one.get("output_index") == index]
            assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])
        return whole

    def take(self, whole):
        self.history += whole["output"]
        reply = Reply()
        for item in whole["output"]:
            if item["type"] == "function_call":
                reply.add_call(item["call_id"], item["name"], json.loads(item["arguments"]))
            elif item["type"] == "reasoning":
                reply.reasoning += item["content"][0]["text"]
            else:
                reply.text += item["content"][0]["text"]
        assert whole["status"] == "completed", reply
        return reply

    def tokens(self, usage):
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]

    def give(self, results):
        for identifier, text in results.items():
            self.history.append(dict(type="function_call_output", call_id=identifier, output=text))


PROTOCOLS = [Chat, Messages, Responses]
