"""Grades 8 answers of 300 tokens on 30 criteria with a local judge, in Rubrium and in batched transformers passes."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import SMALL_MODEL, TUNED_ALLOCATOR, Words, read_rows, run_rubrium, write_rows
from transformers import AutoModelForCausalLM

ANSWERS, TOKENS, CRITERIA = 8, 300, 30
# Asked for "Yes or No", the default judge says yes to everything, and equal verdicts would show nothing.
TEMPLATE = "Answer:\n{{ answer }}\n\nIs this true of the answer? {{ criterion.text }}\nReply No or Yes."
SCENARIO = """
extends = "evaluate+stored"
models.judge = { type = "torch" }
"""


def grade_in_transformers(
    model: str, dtype: str, words: Words, questions: list[str], batch: int
) -> tuple[list[float], float]:
    """Each question's log-odds of yes, and the seconds that they all took."""
    judge = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    tokenizer = words.tokenizer
    spellings = [
        [space + case(reply) for space in ("", " ") for case in (str, str.lower, str.upper)] for reply in ("Yes", "No")
    ]
    yes, no = ([ids[0] for ids in map(tokenizer.encode, own) if len(ids) == 1] for own in spellings)

    def grade(some: list[str]) -> list[float]:
        turns = [[{"role": "user", "content": question}] for question in some]
        texts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        # The questions are equally long, so there is no padding to pay for.
        logits = judge(**tokenizer(texts, return_tensors="pt"), logits_to_keep=1, use_cache=False).logits[:, -1].float()
        return list((logits[:, yes].logsumexp(1) - logits[:, no].logsumexp(1)).tolist())

    with torch.inference_mode():
        grade(questions[:batch])
        started = time.perf_counter()
        odds = [odds for first in range(0, len(questions), batch) for odds in grade(questions[first : first + batch])]
    return odds, time.perf_counter() - started


def main() -> None:
    if not TUNED_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | TUNED_ALLOCATOR)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--batch", type=int, default=8)
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16" if has_bf16 else "float32")
    options = parser.parse_args()
    words = Words(options.model)
    answers = ["A " + words.text(TOKENS - 1) for _ in range(ANSWERS)]
    criteria = [f"It mentions {words.text(10)}." for _ in range(CRITERIA)]

    with tempfile.TemporaryDirectory() as scratch:
        scenario, out = Path(scratch, "grade.toml"), Path(scratch, "run")
        scenario.write_text(SCENARIO)
        data = write_rows(
            Path(scratch, "tasks.jsonl"), [{"prompt": "Write.", "responses": answers, "rubric": criteria}]
        )
        settings = {
            "models.judge.weights": options.model,
            "models.judge.dtype": options.dtype,
            "nodes.grader.prompt": TEMPLATE,
        }
        ours = run_rubrium(scenario, data, settings, out).each("eval/seconds")[0]
        graded = read_rows(out / "eval.jsonl")[0]["verdicts"]["grader"]["rubrics"][0]["met"]

    fill = TEMPLATE.replace("{{ answer }}", "{0}").replace("{{ criterion.text }}", "{1}").format
    questions = [fill(answer, criterion) for criterion in criteria for answer in answers]
    odds, theirs = grade_in_transformers(options.model, options.dtype, words, questions, options.batch)
    verdicts = [bool(verdict) for criterion in graded for verdict in criterion]
    same = sum(verdict == (own > 0) for verdict, own in zip(verdicts, odds, strict=True))
    print(f"Rubrium {ours:.1f} s, transformers {theirs:.1f} s, ratio {theirs / ours:.2f}")
    print(f"{same} of {len(verdicts)} verdicts are the same; {sum(verdicts)} are yes")
    if options.dtype != "float32":
        # Rounding turns close verdicts on both sides, so each is also held against single precision.
        exact, _ = grade_in_transformers(options.model, "float32", words, questions, options.batch)
        for name, given in [("Rubrium", verdicts), ("transformers", [own > 0 for own in odds])]:
            turned = [abs(own) for verdict, own in zip(given, exact, strict=True) if verdict != (own > 0)]
            print(
                f"{name} turns {len(turned)} of float32's, whose log-odds are within {max(turned, default=0):.2f} of 0"
            )


if __name__ == "__main__":
    main()
