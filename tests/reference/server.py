"""Answers the Rust tests' questions with transformers and plain PyTorch: a JSON line in, a JSON line out."""

import json
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import models
import tools as tool_functions
import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, logging
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.chat_template_utils import get_json_schema, render_jinja_template
from trl_loss import pad, trl_dpo_loss, trl_loss

SCRATCH = tempfile.TemporaryDirectory()


def load(model):
    if Path(model, "adapter_config.json").exists():
        return PeftModel.from_pretrained(
            load(PeftConfig.from_pretrained(model).base_model_name_or_path), model, is_trainable=True
        )
    loaded, report = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return loaded


def save(tensors):
    path = Path(tempfile.mkdtemp(dir=SCRATCH.name), "tensors.safetensors")
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)
    return str(path)


def as_stored(model, tensors):
    """transformers fuses and renames a mixture's experts as it loads them."""
    return {name: tensor.clone() for name, tensor in revert_weight_conversion(model, tensors).items()}


def fixture(name):
    folder = Path(SCRATCH.name, name)
    if not folder.exists():
        models.make(name, folder)
    return str(folder)


def load_tokenizer(model):
    # For a Qwen config, AutoTokenizer would swap in Qwen's own pre-tokenizer, which the fixtures don't have.
    return (PreTrainedTokenizerFast if model.startswith(SCRATCH.name) else AutoTokenizer).from_pretrained(model)


def prompt(model, messages, thinking):
    extra = {} if thinking is None else {"enable_thinking": thinking}
    return load_tokenizer(model).apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **extra)


def verdict_tokens(model):
    return models.verdict_tokens(load_tokenizer(model))


def templates(messages, tokens, tools=None):
    """The name, the source and the prompt of each of TRL's chat templates that can render these messages."""
    found = []
    for path in sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja")):
        with suppress(Exception):
            source = path.read_text()
            prompts, _ = render_jinja_template(
                [messages], tools, chat_template=source, add_generation_prompt=True, **tokens
            )
            found.append([path.stem, source, prompts[0]])
    return found


def store_head(model, scale, keep_embedding):
    """Rewrites a tied model's weights with a head of their own."""
    tensors = {name: tensor.clone() for name, tensor in load(model).state_dict().items()}
    tensors["lm_head.weight"] *= scale
    if not keep_embedding:
        del tensors["model.embed_tokens.weight"]
    for path in Path(model).glob("model*.safetensors*"):
        path.unlink()
    save_file(tensors, Path(model, "model.safetensors"), {"format": "pt"})


def adapt(model, folder, **settings):
    """Saves random adapters as peft does."""
    torch.manual_seed(0)
    get_peft_model(load(model), LoraConfig(r=3, init_lora_weights=False, **settings)).save_pretrained(folder)
    load_tokenizer(model).save_pretrained(folder)


def conversation(model, messages):
    return load_tokenizer(model).apply_chat_template(messages, return_dict=False)


def logits(model, tokens):
    return save({"logits": load(model)(torch.tensor([tokens])).logits[0]})


def exact_logits(model, tokens):
    return save({"logits": load(model).double()(torch.tensor([tokens])).logits[0]})


def greedy(model, question, max_tokens):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    output = load(model).generate(inputs, do_sample=False, max_new_tokens=max_tokens, eos_token_id=[0, 2, 3])
    return tokenizer.decode(output[0, inputs.shape[1] :], skip_special_tokens=True)


def greedy_ids(model, conversations, max_tokens):
    loaded, found = load(model), []
    for messages in conversations:
        ids = prompt(model, messages, False)
        output = loaded.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=max_tokens)
        found.append([ids, output[0, len(ids) :].tolist()])
    return found


def sample_scores(model, sample):
    """One whole sequence on its own: no cache, no sharing, and a dense head."""
    tokens = torch.tensor([sample["prompt"] + sample["output"]])
    scores = model(tokens).logits[0, len(sample["prompt"]) - 1 : -1] / sample["temperature"]
    if sample["allowed"]:
        mask = torch.full_like(scores, -torch.inf)
        for row, allowed in enumerate(sample["allowed"]):
            mask[row, allowed] = 0
        scores = scores + mask
    return scores


def sample_log_probs(model, sample):
    return sample_scores(model, sample).log_softmax(-1).gather(1, torch.tensor(sample["output"])[:, None])[:, 0]


def entropy(model, samples):
    loaded = load(model)
    scores = torch.cat([sample_scores(loaded, sample) for sample in samples])
    return torch.distributions.Categorical(logits=scores).entropy().mean().item()


def log_probs(model, samples):
    loaded = load(model)
    return [sample_log_probs(loaded, sample).tolist() for sample in samples]


def grpo_loss(model, samples, clip):
    total = 0
    for sample in samples:
        ratio = (sample_log_probs(model, sample) - torch.tensor(sample["log_probs"])).exp()
        total -= torch.minimum(ratio * sample["advantage"], ratio.clamp(*clip) * sample["advantage"]).sum()
    return total / sum(len(sample["output"]) for sample in samples)


def backward(model, loss):
    loss.backward()
    # peft leaves an adapter's name out of the files that it writes.
    found = {
        name.replace(".default", ""): tensor.grad for name, tensor in model.named_parameters() if tensor.requires_grad
    }
    return {"loss": loss.item(), "path": save(found if isinstance(model, PeftModel) else as_stored(model, found))}


def gradients(model, samples, clip):
    loaded = load(model)
    return backward(loaded, grpo_loss(loaded, samples, clip))


def conversation_gradients(model, heard, conversations, keeps_history):
    """On-policy, so the loss is the advantage times each sampled token's log-probability, over their count."""
    loaded, tokenizer, total, count = load(model), load_tokenizer(model), 0, 0
    for one in conversations:
        messages, rows = [], []
        for question, turn in zip(heard, one["said"], strict=True):
            messages.append({"role": "user", "content": question})
            if keeps_history and rows:
                ids, mask = rows.pop()
                end = "" if ids[-1] in (0, 2, 3) else "<|im_end|>"
                between = f"{end}\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
                added = tokenizer.encode(between, add_special_tokens=False)
            else:
                ids, mask, added = [], [], prompt(model, messages, False)
            rows.append((ids + added + turn["ids"], mask + [0] * len(added) + [1] * len(turn["ids"])))
            messages.append({"role": "assistant", "content": turn["text"]})
        for ids, mask in ((torch.tensor(ids), torch.tensor(mask)) for ids, mask in rows):
            chosen = loaded(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            total, count = total - one["advantage"] * (chosen * mask[1:]).sum(), count + mask.sum()
    return backward(loaded, total / count)


def tool_schemas(names):
    return [get_json_schema(getattr(tool_functions, name)) for name in names]


def trl_gradients(model, samples, **settings):
    loaded = load(model)
    found = [sample_log_probs(loaded, sample) for sample in samples]
    return backward(loaded, trl_loss(loaded, found, samples, **settings))


def dpo_gradients(model, reference, samples, beta):
    loaded = load(model)
    return backward(loaded, trl_dpo_loss(loaded, load(reference), AutoTokenizer.from_pretrained(model), samples, beta))


def supervised_gradients(model, samples):
    loaded = load(model)
    tokens = pad(sample["prompt"] + sample["output"] for sample in samples)
    is_output = pad([False] * len(sample["prompt"]) + [True] * len(sample["output"]) for sample in samples)
    return backward(loaded, loaded(tokens, labels=tokens.where(is_output, -100)).loss)


def train(model, samples, clip, steps, max_grad_norm, weight_decay, **adam):
    loaded = load(model)
    groups = [
        {"params": [tensor for tensor in loaded.parameters() if (tensor.dim() > 1) == decays], "weight_decay": decay}
        for decays, decay in [(True, weight_decay), (False, 0.0)]
    ]
    optimiser = torch.optim.AdamW(groups, **adam)
    for _ in range(steps):
        grpo_loss(loaded, samples, clip).backward()
        torch.nn.utils.clip_grad_norm_(loaded.parameters(), max_grad_norm)
        optimiser.step()
        optimiser.zero_grad()
    return save(as_stored(loaded, dict(loaded.named_parameters())))


def peak_megabytes(command, folder):
    """Started from a fresh interpreter, since a child's peak begins at its parent's size."""
    measure = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", measure, *command], cwd=folder)) / 1024


def main():
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    torch.set_num_threads(1)
    replies, sys.stdout = sys.stdout, sys.stderr
    calls = [fixture, prompt, logits, exact_logits, greedy, log_probs, gradients, train, peak_megabytes]
    calls += [conversation, entropy, trl_gradients, supervised_gradients, templates, store_head, verdict_tokens]
    calls += [adapt, greedy_ids, dpo_gradients, conversation_gradients, tool_schemas]
    operations = {call.__name__: call for call in calls}
    for line in sys.stdin:
        operation, arguments = json.loads(line)
        try:
            reply = {"Ok": operations[operation](**arguments)}
        except Exception:
            reply = {"Err": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    with SCRATCH:
        main()
