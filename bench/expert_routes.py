"""Prints the experts that a real model chooses, a line for each answer, for expert_hits to replay.

PD-Engine answers the prompts of the drafts' benchmark, and transformers routes each conversation.
"""

import argparse
import json
from pathlib import Path

import torch
from common import HERE, json_from
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = json.loads((HERE / "draft_prompts.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path, default=HERE.parent / "build/bin/pd-engine")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    chosen: list[torch.Tensor] = []  # [layers] of [tokens, chosen]
    for name, module in model.named_modules():
        if name.endswith(".router"):
            [weight] = module.parameters()
            module.register_forward_hook(
                lambda _, given, __, weight=weight: chosen.append(
                    (given[0].flatten(end_dim=-2) @ weight.T)
                    .topk(model.config.num_experts_per_tok)
                    .indices
                )
            )

    for prompt in PROMPTS["chat"] + PROMPTS["rewrite"] + PROMPTS["fresh"]:
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        flags = ["--json", "--seed", 1, "-n", 256, "--ids", ",".join(map(str, ids))]
        answer = json_from(args.engine, "run", args.model, *flags)["output_ids"]
        chosen.clear()
        with torch.no_grad():
            model(torch.tensor([ids + answer]))
        routes = torch.stack(chosen, dim=1).tolist()
        experts = model.config.num_local_experts
        print(json.dumps({"experts": experts, "answer": routes[len(ids) :]}), flush=True)


if __name__ == "__main__":
    main()
