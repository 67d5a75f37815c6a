"""Writes tests/text/tokenizer/data: two small vocabularies, and what `tokenizers` makes of them.

Run it with .deps/oracles/bin/python.
"""

import json
from pathlib import Path

from tokenizer_styles import STYLES, base_document, mixed_text, restyle
from tokenizers import Tokenizer

DATA = Path(__file__).resolve().parents[1] / "text/tokenizer/data"

TEXTS = [
    "",
    " ",
    "  the north",
    "Add 48213 and 9057",
    "north\n\nsouth",
    "zork",
    "yes</s> maybe",
    "yes</s>maybe",
    "<s>THEY'RE  1 \r\n\tMcDonald  ",
    "🦉 鬱的",
    "e\u0301a\u0307\u0323a\u1df6\u0323 \u180e\u180ex\0",
    "<think>><think><thin \n<L> <R>\xa0 x",
    "word sword word_ éword (word) a b",
    mixed_text(60, seed=2),
]


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def main():
    DATA.mkdir(exist_ok=True)
    bases = {base: base_document(base, merges=100) for base in ["byte_level", "sentencepiece"]}
    for base, document in bases.items():
        (DATA / f"{base}.json").write_text(compact(document) + "\n", encoding="utf-8")

    lines = [f'"texts":{compact(TEXTS)}']
    for name, (base, changes) in STYLES.items():
        tokenizer = Tokenizer.from_str(json.dumps(restyle(bases[base], changes)))
        ids = [tokenizer.encode(text).ids for text in TEXTS]
        case = {
            "base": base,
            "changes": changes,
            "ids": ids,
            "decoded": tokenizer.decode_batch(ids),
        }
        lines.append(f'"{name}":{compact(case)}')
    (DATA / "styles.json").write_text("{" + ",\n".join(lines) + "}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
