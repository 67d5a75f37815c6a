"""How many of JSONSchemaBench's schemas the token masks enforce, and whether they do so rightly.

    python bench/schema_coverage.py JSONSCHEMABENCH/data TOKENIZER_FOLDER

It needs `jsonschema`, and the `grammar_walk` program that `make test` builds.
"""

import argparse
import collections
import json
import random
import statistics
import subprocess
from pathlib import Path
from typing import Any

import jsonschema

WALKER = Path(__file__).resolve().parents[1] / "build/tests/bin/grammar_walk"
WALKS = 5


def ask(walker: "subprocess.Popen[str]", **request: Any) -> Any:
    assert walker.stdin and walker.stdout
    print(json.dumps(request), file=walker.stdin, flush=True)
    return json.loads(walker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    paths = sorted(options.schemas.rglob("*.json"))
    counts: collections.Counter[str] = collections.Counter()
    times: list[float] = []
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [WALKER, options.tokenizer], stdin=pipe, stdout=pipe, text=True
    ) as walker:
        for path in random.Random(options.seed).sample(paths, options.count):
            schema = json.loads(path.read_bytes())
            answer = ask(walker, schema=schema, walks=WALKS, texts=[])
            if "error" in answer:
                counts["schemas refused"] += 1
                print(f"{path.name}: {answer['error']}")
                continue
            counts[
                "schemas held by masks" if answer["exact"] else "schemas checked afterwards"
            ] += 1
            validator = jsonschema.validators.validator_for(schema)(schema)
            for text, passed in zip(answer["documents"], answer["passed"], strict=True):
                if not passed:
                    counts["documents caught afterwards"] += 1
                elif error := next(validator.iter_errors(json.loads(text)), None):
                    counts["documents WRONG"] += 1
                    print(f"{path.name}: WRONG: {error.message[:200]}")
                else:
                    counts["documents valid"] += 1
            times += ask(walker, schema=schema, walks=0, texts=answer["documents"][:1])[
                "microseconds"
            ]
    for name, count in sorted(counts.items()):
        print(f"{count:6} {name}")
    print(f"{len(times)} masks: median {statistics.median(times):.0f} us")
    raise SystemExit(counts["documents WRONG"] > 0)


if __name__ == "__main__":
    main()
