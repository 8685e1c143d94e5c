"""Writes the reference checker's verdict for every IFEval instruction on every response.

Usage: ifeval_crossed.py DATA [edges] > crossed.jsonl, where DATA holds ifeval/ and infobench/. With `edges`, each
response is instead asked for just the counts and the language that the reference finds in it. It needs lm_eval,
langdetect, immutabledict and NLTK with its `punkt_tab`. The ignored test in tests/end_to_end/ifeval.rs reads it.
"""

import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import langdetect  # type: ignore[import-not-found]
import nltk  # type: ignore[import-not-found]
from lm_eval.tasks.ifeval import instructions_util, utils  # type: ignore[import-not-found]


def rows(name: str) -> list[Any]:
    with (Path(sys.argv[1]) / name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def edges(response: str) -> list[Any]:
    capitals = sum(word.isupper() for word in nltk.word_tokenize(response))
    counts = [
        ("length_constraints:number_words", "relation", "num_words", instructions_util.count_words(response)),
        (
            "length_constraints:number_sentences",
            "relation",
            "num_sentences",
            instructions_util.count_sentences(response),
        ),
        ("change_case:capital_word_frequency", "capital_relation", "capital_frequency", capitals),
    ]
    asked = [(kind, {relation: "less than", number: count + 1}) for kind, relation, number, count in counts]
    asked += [(kind, {relation: "at least", number: count}) for kind, relation, number, count in counts if count]
    with suppress(langdetect.LangDetectException):
        if (language := langdetect.detect(response)) in instructions_util.LANGUAGE_CODES:
            asked.append(("language:response_language", {"language": language}))
    return asked


langdetect.DetectorFactory.seed = 0
langdetect.detect = cache(langdetect.detect)
nltk.word_tokenize = cache(nltk.word_tokenize)
instructions_util.count_sentences = cache(instructions_util.count_sentences)
instructions_util.count_words = cache(instructions_util.count_words)

tasks = rows("ifeval/tasks.jsonl")
pairs = {
    json.dumps(pair): pair for task in tasks for pair in zip(task["instruction_id_list"], task["kwargs"], strict=True)
}
# In place of a character that is no letter, the reference counts a random letter.
crossed = [pair for pair in pairs.values() if pair[1].get("letter", "a").isalpha()]
languages = [pair for pair in crossed if "language" in pair[1]]
crossed = [pair for pair in crossed if pair not in languages]
responses = [row["response"] for row in rows("ifeval/responses.jsonl")]
responses += [row["output"] for row in rows("infobench/tasks.jsonl")]

for key, response in enumerate(responses):
    # Detection is slow, so the languages take turns.
    asked = edges(response) if "edges" in sys.argv[2:] else [*crossed, languages[key % len(languages)]]
    kinds, arguments = zip(*asked, strict=True)
    example = utils.InputExample(key, kinds, f"Prompt {key}", arguments)
    strict = utils.test_instruction_following_strict(example, response).follow_instruction_list
    loose = utils.test_instruction_following_loose(example, response).follow_instruction_list
    print(json.dumps(vars(example) | {"response": response, "strict": strict, "loose": loose}))
