"""Times a training step in Rubrium and in TRL, one after the other, and prints the ratio.

The defaults are the reference step. Options that this script doesn't know go to trl_step.py.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from measure import HERE, SMALL_MODEL, Shape, Words, asking, read_rows, step_rubrium, step_trl, write_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, help="prompts in TRL's conversational form (default: made here)")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompt-tokens", type=int, default=214)
    parser.add_argument("--prompts", type=int, default=Shape.prompts)
    parser.add_argument("--answers", type=int, default=Shape.answers)
    parser.add_argument("--tokens", type=int, default=Shape.tokens)
    parser.add_argument("--ragged", action="store_true", help="real questions, whose answers end when they end")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train adapters, not the weights")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: bf16 where the hardware has it")
    parser.add_argument("--recompute", action="store_true", help="gradient checkpointing in Rubrium, for less memory")
    parser.add_argument("--warm-up", type=int, default=3)
    parser.add_argument("--timed", type=int, default=3)
    options, extra = parser.parse_known_args()
    shape, steps = (
        Shape(options.prompts, options.answers, options.tokens, options.ragged, options.lora),
        options.warm_up + options.timed,
    )

    if shape.ragged:
        topics = [row["id"] for row in read_rows(HERE.parent / "scenarios/data/demo-held-out.jsonl")]
        rows = [asking(f"In a few sentences, tell me about {topic}.") for topic in topics]
    else:
        words = Words(options.model)
        rows = [words.prompt(options.prompt_tokens) for _ in range(shape.prompts * steps)]
    with tempfile.TemporaryDirectory() as scratch:
        data = options.data or write_rows(Path(scratch, "prompts.jsonl"), rows)
        settings = {"models.policy.recompute": True} if options.recompute else {}
        ours = step_rubrium(
            data, options.model, shape, steps, {"models.policy.dtype": options.dtype or "auto", **settings}
        )
        theirs = step_trl(
            data, options.model, shape, steps, extra + (["--dtype", options.dtype] if options.dtype else [])
        )

    medians = []
    for name, run in [("Rubrium", ours), ("TRL", theirs)]:
        medians.append(statistics.median(run.each()[options.warm_up :]))
        every = zip(run.each(), run.each("reasoner/output_tokens"), strict=True)
        shown = ", ".join(f"{seconds:.2f} s for {tokens:.0f} tokens" for seconds, tokens in every)
        print(f"{name:8} {medians[-1]:6.2f} s {run.gigabytes:5.1f} GB   every step: {shown}")
    print(f"ratio    {medians[1] / medians[0]:6.2f}   {theirs.gigabytes / ours.gigabytes:5.1f}")


if __name__ == "__main__":
    main()
