"""Token masks allow only documents that `jsonschema` and Pydantic accept, and the usual ones."""

import contextlib
import datetime
import enum
import ipaddress
import json
import random
import statistics
import subprocess
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from openai.lib._pydantic import to_strict_json_schema
from pydantic import AnyUrl, BaseModel, Field
from test_tokenizer import real_qwen, stand_in


class Colour(enum.Enum):
    RED = "red"
    GREEN = 'grün "g"'


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(gt=0, lt=99.5)


class Person(BaseModel):
    """Someone with pets."""

    name: str = Field(min_length=1, max_length=40, examples=["Ann"])
    colour: Colour = Field(description="The favourite.")
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=3)
    home: tuple[float, float] | None = None
    story: str = ""


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date
    hour: datetime.time
    moment: datetime.datetime
    host: ipaddress.IPv4Address
    other: ipaddress.IPv6Address
    link: AnyUrl
    length: datetime.timedelta
    code: str = Field(pattern=r"^[A-Z]{2}-\d{3}$")


class Tree(BaseModel):
    value: int | str | bool
    children: list["Tree"] = []


class Maps(BaseModel):
    counts: dict[Colour, int]
    anything: dict[str, Any]


MOMENT = datetime.datetime(2024, 2, 29, 23, 59, 1, 250, datetime.UTC)
EXAMPLES = [
    Person(
        name="Zoë 🦉 Okafor",
        colour=Colour.GREEN,
        pets=[Cat(lives=9), Dog(weight=0.25)],
        home=(-1.5e-7, 48.0),
        story='She said "hello" to the <b>owl</b>,\nand then walked home along the river. ' * 3,
    ),
    Event(
        id=uuid.UUID(int=0xABCDEF << 90),
        day=datetime.date(2000, 2, 29),
        hour=MOMENT.timetz(),
        moment=MOMENT,
        host=ipaddress.IPv4Address("192.0.2.255"),
        other=ipaddress.IPv6Address("2001:db8::7"),
        link="https://tides.example:8443/a%20b?day=2#top",
        length=datetime.timedelta(days=3, hours=2),
        code="AB-123",
    ),
    Tree(value=-3, children=[Tree(value="a\\b", children=[Tree(value=True)]), Tree(value=0)]),
    Maps(counts={Colour.RED: 2**63}, anything={"a": [None, {"b": 1.5}], "": {}}),
]


@contextlib.contextmanager
def walker(pd, folder):
    command = [Path(pd.path).parents[1] / "tests/bin/grammar_walk", folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(schema, walks=0, texts=()):
            request = {"schema": schema, "walks": walks, "texts": list(texts)}
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ask


@pytest.fixture(scope="module", params=["qwen", "llama2"])
def ask(pd, tmp_path_factory, request):
    with walker(pd, stand_in(request.param, tmp_path_factory.mktemp("tokenizer"))) as function:
        yield function


def check_model(ask, example, walks):
    """Returns the masks' times on the example."""
    model = type(example)
    texts = [example.model_dump_json(), example.model_dump_json(indent=2)]
    if model is not Maps:  # OpenAI's strict form has no maps
        assert ask(to_strict_json_schema(model), 0, texts)["accepted"] == [True, True]
    schema = model.model_json_schema()
    answer = ask(schema, walks, texts)
    assert answer["accepted"] == [True, True]
    assert len(answer["documents"]) == walks
    for document in answer["documents"]:
        jsonschema.Draft202012Validator(schema).validate(json.loads(document))
        model.model_validate_json(document, strict=True)
    return answer["microseconds"]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: type(example).__name__)
def test_pydantic_model(ask, example):
    check_model(ask, example, walks=200)


def test_real_vocabulary(pd, data, tmp_path):
    with walker(pd, real_qwen(data, tmp_path)) as ask:
        times = [time for example in EXAMPLES for time in check_model(ask, example, walks=20)]
    median, mean, worst = statistics.median(times), statistics.mean(times), max(times)
    print(f"{len(times)} masks: median {median:.0f}, mean {mean:.0f}, worst {worst:.0f} us")


VALUES = [
    None,
    True,
    False,
    0,
    1,
    1.0,
    -7,
    2.5,
    100,
    "",
    "a",
    "ab",
    "é🦉\n",
    [],
    [1, "a"],
    {},
    {"a": 1},
]
NUMBERS = [-100, -2.5, -1, 0, 1e-9, 0.1, 1, 7, 99.99, 1000, 2**63, 1e300]
PATTERNS = ["a", "^a.?$", r"^\w+$", r"^[^\w\s]{2,}", "^(?!a)(b|é)*$", r"\d\D$"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    keywords = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 3)),
        "enum": lambda: rng.sample(VALUES, 6),
        "const": lambda: rng.choice(VALUES),
    }
    for key in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]:
        keywords[key] = lambda: rng.choice(NUMBERS)
    for key in ["minLength", "maxLength", "minItems", "maxItems"]:
        keywords[key] = lambda: rng.randint(0, 4)
    keywords["pattern"] = lambda: rng.choice(PATTERNS)
    keywords["uniqueItems"] = lambda: True
    keywords["multipleOf"] = lambda: rng.choice([1, 2, 7])
    keywords["minProperties"] = keywords["maxProperties"] = lambda: rng.randint(0, 2)
    if depth > 0:
        keywords |= dict.fromkeys(["not", "if", "then", "else", "contains"], inner)
        keywords["patternProperties"] = lambda: {key: inner() for key in rng.sample(PATTERNS, 2)}
        keywords["dependentRequired"] = lambda: {"a": ["ab"]}
        keywords |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], several)
        keywords |= dict.fromkeys(["items", "additionalProperties", "propertyNames"], inner)
        keywords["properties"] = lambda: {
            name: inner() for name in rng.sample(["a", "ab", "é", ""], 2)
        }
        keywords["required"] = lambda: rng.sample(["a", "ab", "c"], rng.randint(1, 2))
    elif rng.random() < 0.2:
        return rng.choice([True, False, {"$ref": "#/$defs/shared"}])
    chosen = rng.sample(list(keywords), rng.randint(1, 4))
    return {key: keywords[key]() for key in ["type"] * rng.randint(0, 1) + chosen}


def test_random_schemas(ask):
    rng = random.Random(6)
    shared = {"type": ["array", "integer"], "items": {"$ref": "#/$defs/shared"}}
    documents = 0
    for _ in range(1000):
        schema = {**random_schema(rng, 2), "$defs": {"shared": shared}}
        answer = ask(schema, 10, map(json.dumps, VALUES))
        if "error" in answer:
            continue
        validator = jsonschema.Draft202012Validator(schema)
        taken = [value for value, yes in zip(VALUES, answer["accepted"], strict=True) if yes]
        written = [
            text for text, yes in zip(answer["documents"], answer["passed"], strict=True) if yes
        ]
        for value in [*map(json.loads, written), *taken]:
            assert validator.is_valid(value), (schema, value)
        documents += len(written)
    assert documents > 4000


def test_numbers_are_accepted_exactly_when_valid(ask):
    rng = random.Random(6)
    for _ in range(100):
        low, high = sorted(rng.sample(range(-3000, 3000), 2))
        scale = rng.choice([1, 10, 1000])
        schema = {
            "type": "number",
            rng.choice(["minimum", "exclusiveMinimum"]): low / scale,
            rng.choice(["maximum", "exclusiveMaximum"]): (high + 1) / scale,
        }
        near = [edge + step for edge in (low, 0, high) for step in range(-2, 3)]
        values = [value / scale for value in near + rng.sample(range(-9999, 9999), 20)]
        want = list(map(jsonschema.Draft202012Validator(schema).is_valid, values))
        assert ask(schema, 0, map(json.dumps, values))["accepted"] == want, schema


def test_dates_follow_the_calendar(ask):
    def exists(text):
        with contextlib.suppress(ValueError):
            return bool(datetime.date.fromisoformat(text))
        return False

    years = [0, 4, 1900, 2000, 2023, 2024]
    texts = [
        f"{y:04}-{m:02}-{d:02}" for y in years for m in range(14) for d in [0, 1, *range(28, 33)]
    ]
    answer = ask({"type": "string", "format": "date"}, 0, map(json.dumps, texts))
    assert answer["accepted"] == list(map(exists, texts))
