"""Tiny random embedding models and cross-encoders, and transformers as the reference for them."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from engine.models.files import find_folder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = "a tide turns twice each day because the moon pulls on every ocean "
TEXTS = ["", "Hello, wörld! 你好", "one [PAD] and [UNK] within", WORDS, WORDS * 3, WORDS * 12, WORDS * 60]
# Sizes that fill no vector and no panel.
TINY = {
    "vocab_size": 30522,
    "hidden_size": 42,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 202,
    "initializer_range": 0.2,
}


@cache
def wordpiece():
    return transformers.AutoTokenizer.from_pretrained(find_folder(MINILM), model_max_length=200)


@torch.no_grad()
def save_encoder(folder, family="bert", *, classifier=False, loader=transformers.AutoModel, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**TINY, "num_labels": 1, **options})
    model = (transformers.AutoModelForSequenceClassification if classifier else loader).from_config(config)
    for parameter in model.parameters():  # zeros and ones would hide an encoder that ignores them
        parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    wordpiece().save_pretrained(folder)
    return str(folder)


def save_modules(folder, pooling=None, after=(("Normalize", None, None),), transformer=None, **model):
    """The files that sentence-transformers adds. Each module `after` the pooling is a kind, settings and weights."""
    folder, listed = Path(folder), [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    modules = [("Pooling", pooling or {"pooling_mode_mean_tokens": True}, None), *after]
    for index, (kind, settings, weights) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if settings is not None:
            (own := folder / listed[-1]["path"]).mkdir(exist_ok=True)
            (own / "config.json").write_text(json.dumps(settings))
        if weights is not None:
            save_file(weights, own / "model.safetensors")
    files = {"modules": listed, "sentence_bert_config": transformer or {}, "config_sentence_transformers": model}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


@torch.inference_mode()
def reference_states(model, texts, loader=transformers.AutoModel, **options):
    """Each text alone, so without padding."""
    reference, tokenizer = loader.from_pretrained(model).eval(), transformers.AutoTokenizer.from_pretrained(model)
    inputs = [tokenizer([text], truncation=True, return_tensors="pt", **options) for text in texts]
    return [reference(each.input_ids)[0][0] for each in inputs]


def mean_embeddings(states):
    return torch.nn.functional.normalize(torch.stack([each.mean(0) for each in states])).numpy()


@torch.inference_mode()
def reference_logits(model, query, documents):
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    pairs = [tokenizer([query], [text], truncation=True, return_tensors="pt") for text in documents]
    return torch.cat([reference(**pair).logits[0] for pair in pairs])
