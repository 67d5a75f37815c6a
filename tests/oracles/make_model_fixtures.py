"""Writes what transformers computes for each model in tests/families to its expected.txt.

A line holds a position of the seeded prompt, then five pairs of a token and its log-probability.
"""

from random_models import ALL_FAMILIES, logprobs, random_model, random_tokens

SEED = 1
POSITIONS = [0, 1, 36, 37, 69, 70, 150, 299]

for folder in ALL_FAMILIES:
    model = random_model(folder)
    vocab = model.config.get_text_config().vocab_size
    rows = logprobs(model, random_tokens(SEED, POSITIONS[-1] + 1, vocab))
    lines = []
    for position in POSITIONS:
        values, tokens = rows[position].topk(5)
        pairs = (f"{token} {value:.5f}" for token, value in zip(tokens, values, strict=True))
        lines.append(f"{position} {' '.join(pairs)}\n")
    (folder / "expected.txt").write_text("".join(lines))
