"""Each client library, with its default settings, finishes a tool loop and knows a full context."""

import asyncio
import json
import os

import anthropic
import openai
import pytest
from calling import ANSWER, serving_a_caller
from pydantic import BaseModel
from servers import KEY, serving
from smollm2 import SMOLLM2

QUESTION = "When is high water in Brest?"
TOO_LONG = "tide " * 2000
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
# Nothing may be sent anywhere but to the server. Some libraries read these as they are imported.
os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
}


def point_at(server, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in "OPENAI_API_KEY", "ANTHROPIC_API_KEY":
        monkeypatch.setenv(name, KEY)
    for name in "ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE":
        monkeypatch.setenv(name, server.url)
    for name in "OPENAI_BASE_URL", "OPENAI_API_BASE":
        monkeypatch.setenv(name, f"{server.url}/v1")


@pytest.fixture(scope="module")
def server(pd, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    with serving_a_caller(pd, folder, "tide", {"port": "Brest"}, context=4096) as running:
        yield running


@pytest.fixture
def scripted(server, monkeypatch):
    point_at(server, monkeypatch)


@pytest.fixture
def tide(scripted):
    """The tool, which each loop must call once."""
    asked = []

    def tide(port: str) -> str:
        """Gives the next high water."""
        asked.append(port)
        return "12:00"

    yield tide
    assert asked and set(asked) == {"Brest"}


def asking(text):
    return [{"role": "user", "content": text}]


def chat_loop(complete, tide):
    messages = asking(QUESTION)
    tools = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
    message = complete(messages=messages, tools=tools).choices[0].message
    [call] = message.tool_calls
    result = tide(**json.loads(call.function.arguments))
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    return complete(messages=messages, tools=tools).choices[0].message.content


def test_openai_chat(tide):
    create = openai.OpenAI().chat.completions.create
    assert chat_loop(lambda **more: create(model="any", **more), tide) == ANSWER
    with pytest.raises(openai.BadRequestError) as refusal:
        create(model="any", messages=asking(TOO_LONG))
    assert refusal.value.code == "context_length_exceeded"


def test_openai_responses(tide):
    responses = openai.OpenAI().responses
    common = dict(model="any", tools=[{"type": "function", "name": "tide", "parameters": SCHEMA}])
    first = responses.create(input=QUESTION, **common)
    call = first.output[-1]
    result = dict(call_id=call.call_id, output=tide(**json.loads(call.arguments)))
    result["type"] = "function_call_output"
    with responses.stream(input=[result], previous_response_id=first.id, **common) as stream:
        assert stream.get_final_response().output_text == ANSWER
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(input=TOO_LONG, **common)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(tide, stream):
    client = anthropic.Anthropic()
    common = dict(model="any", max_tokens=100)
    runner = client.beta.messages.tool_runner(
        messages=asking(QUESTION), tools=[anthropic.beta_tool(tide)], stream=stream, **common
    )
    assert runner.until_done().content[-1].text == ANSWER
    assert client.messages.count_tokens(model="any", messages=asking(TOO_LONG)).input_tokens > 10000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(messages=asking(TOO_LONG), **common)


@pytest.mark.parametrize("model", ["openai:any", "openai-chat:any", "anthropic:any"])
def test_pydantic_ai(tide, model):
    from pydantic_ai import Agent, exceptions

    agent = Agent(model, tools=[tide])
    assert agent.run_sync(QUESTION).output == ANSWER
    with pytest.raises(exceptions.ModelContextWindowExceededError):
        agent.run_sync(TOO_LONG)


def test_openai_agents(tide):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="pilot", tools=[function_tool(tide)])

    async def check():
        assert (await Runner.run(agent, QUESTION)).final_output == ANSWER
        streamed = Runner.run_streamed(agent, QUESTION)
        assert [event async for event in streamed.stream_events()]
        assert streamed.final_output == ANSWER
        await Runner.run(agent, TOO_LONG)

    with pytest.raises(openai.BadRequestError) as refusal:
        asyncio.run(check())
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_instructor(scripted, provider):
    import instructor

    class tide(BaseModel):
        port: str

    create = instructor.from_provider(f"{provider}/any").create
    assert create(messages=asking(QUESTION), response_model=tide).port == "Brest"
    with pytest.raises(Exception, match="prompt is too long"):
        create(messages=asking(TOO_LONG), response_model=tide)


@pytest.mark.parametrize("model", ["openai/any", "anthropic/any"])
def test_litellm(tide, model):
    import litellm

    assert chat_loop(lambda **more: litellm.completion(model, **more), tide) == ANSWER
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(model, asking(TOO_LONG))


@pytest.mark.parametrize("model", ["openai:any", "anthropic:any"])
def test_langchain(tide, model):
    from langchain.agents import create_agent
    from langchain_core.exceptions import ContextOverflowError

    agent = create_agent(model, [tide])
    assert agent.invoke({"messages": asking(QUESTION)})["messages"][-1].text == ANSWER
    with pytest.raises(ContextOverflowError):
        agent.invoke({"messages": asking(TOO_LONG)})


def test_typed_answers_from_a_real_model_whose_template_has_no_tools(pd, monkeypatch):
    import instructor
    from pydantic_ai import Agent

    class City(BaseModel):
        name: str
        is_capital: bool

    question = "Tell me about Paris, the capital of France."
    with serving(pd, SMOLLM2) as server:
        point_at(server, monkeypatch)
        create = instructor.from_provider("openai/any").create
        city = create(messages=asking(question), response_model=City, temperature=0)
        assert "Paris" in city.name
        agent = Agent("openai:any", output_type=City, model_settings={"temperature": 0})
        assert "Paris" in agent.run_sync(question).output.name
