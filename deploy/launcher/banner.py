"""What the launcher prints once it is ready."""

import argparse
import os
import sys

from deploy.launcher.front_ends import FrontEnds
from deploy.launcher.model_flags import models_of
from deploy.openai.defaults import sampling_defaults
from deploy.served_models import FailedModel, ServedModel
from engine import EngineError, InferenceEngine

_POOLING_EXAMPLES = {
    "embed": ("embeddings", '{"input": "The tide is rising."}'),
    "rerank": ("rerank", '{"query": "What causes tides?", "documents": ["Bread needs yeast.", "The moon does."]}'),
}


def banner(servers: FrontEnds, flags: argparse.Namespace, seconds: float) -> str:
    models = list(zip(servers.models, models_of(flags), strict=True))
    titles = [f'{own.hf_model_id_path} as "{model.label}"' for model, own in models]
    facts = [_lines(_model_facts(servers, model, own)) for model, own in models]
    if len(models) == 1:
        head = [f"Ready in {seconds:.1f} s: {titles[0]}", *facts[0]]
    else:
        head = [f"Ready in {seconds:.1f} s: {len(servers.models.loaded)} of {len(models)} models"]
        head += [line for title, lines in zip(titles, facts, strict=True) for line in (title, *lines)]
        head.append("The server")
    served, first = next((model, own) for model, own in models if isinstance(model, ServedModel))
    server_facts, example = _server_facts(servers, flags, first)
    if served.engine.task != "generate":
        example = _pooling_example(served.engine.task, flags)
    return "\n".join([*head, *_lines(server_facts), "Try it:", f"  {example}", "Ctrl-C stops the server."])


def _lines(facts: dict[str, str | None]) -> list[str]:
    return [f"  {name:8} {fact}" for name, fact in facts.items() if fact]


def _model_facts(
    servers: FrontEnds, model: ServedModel | FailedModel, flags: argparse.Namespace
) -> dict[str, str | None]:
    if isinstance(model, FailedModel):
        return {"FAILED": model.cause}
    engine = model.engine
    return {
        "engine": f"{flags.engine}, {engine.max_batch_size} prompts at once, {engine.max_seq_len} tokens each",
        "backend": engine.description,
        **({"chat": _chat(engine)} if engine.task == "generate" else {"task": engine.task}),
        "adapters": ", ".join(engine.adapters),
        "sampling": _sampling(engine, applied=flags.generation_config == "auto"),
        "models": ", ".join(servers.triton_names(model)),
    }


def _server_facts(
    servers: FrontEnds, flags: argparse.Namespace, first: argparse.Namespace
) -> tuple[dict[str, str | None], str]:
    """With a command that asks the model `first`."""
    http, grpc, metrics, openai = flags.listeners
    facts: dict[str, str | None] = {
        "OpenAI": f"http://{openai.address}:{openai.port}/v1",
        "CORS": ", ".join(flags.cors_origins),
        "admin": f"open, reading {flags.admin_folder or 'no files'}" if flags.admin_routes else None,
    }
    if servers.triton is None:
        facts["metrics"] = f"http://{openai.address}:{openai.port}/metrics"
        key = "" if flags.api_key is None else ' -H "Authorization: Bearer KEY"'
        example = f"curl{key} http://{openai.local_host}:{openai.port}/v1/models"
    else:
        facts |= {
            "Triton": flags.triton_moved,
            "HTTP": f"http://{http.address}:{http.port}",
            "gRPC": f"grpc://{grpc.address}:{grpc.port}",
            "metrics": f"http://{metrics.address}:{metrics.port}/metrics",
        }
        python = os.path.relpath(sys.executable) if sys.executable.startswith(os.getcwd()) else sys.executable
        model = first.triton_model_name + ("" if first.primary_format == "nemo" else "_nemo")
        key = "" if flags.api_key is None else " --api_key KEY"
        example = (
            f"{python} -m deploy.query --url http://{http.local_host}:{http.port}{key} "
            f'--model_name {model} --prompt "The capital of France is" --max_output_len 32'
        )
    facts["API key"] = "none" if flags.api_key is None else "required"
    return facts, example


def _pooling_example(task: str, flags: argparse.Namespace) -> str:
    route, body = _POOLING_EXAMPLES[task]
    key, openai = "" if flags.api_key is None else ' -H "Authorization: Bearer KEY"', flags.listeners[-1]
    url = f"http://{openai.local_host}:{openai.port}/v1/{route}"
    return f"curl{key} {url} -H 'Content-Type: application/json' -d '{body}'"


def _chat(engine: InferenceEngine) -> str:
    try:
        return engine.chat_template.description or "unavailable: the model has no chat template"
    except EngineError as error:  # completions do not need the template
        return f"unavailable: {error}"


def _sampling(engine: InferenceEngine, applied: bool) -> str | None:
    defaults = ", ".join(f"{name} {value}" for name, value in sampling_defaults(engine).items())
    if applied:
        return f"the OpenAI API defaults to the model's {defaults}" if defaults else "the model recommends no settings"
    return f"the model recommends {defaults}; --generation_config auto applies that" if defaults else None
