"""What the launcher prints once it is ready."""

import argparse
import os
import sys

from deploy.launcher.front_ends import FrontEnds
from deploy.openai.defaults import sampling_defaults
from engine import EngineError, InferenceEngine


def banner(engine: InferenceEngine, servers: FrontEnds, flags: argparse.Namespace, seconds: float) -> str:
    http, grpc, metrics, openai = flags.listeners
    facts = {
        "engine": f"{flags.engine}, {engine.max_batch_size} prompts at once, {engine.max_seq_len} tokens each",
        "backend": engine.description,
        "chat": _chat(engine),
        "sampling": _sampling(engine, applied=flags.generation_config == "auto"),
        "OpenAI": f"http://{openai.address}:{openai.port}/v1",
        "CORS": ", ".join(flags.cors_origins),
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
            "models": ", ".join(servers.triton.model_names),
            "metrics": f"http://{metrics.address}:{metrics.port}/metrics",
        }
        python = os.path.relpath(sys.executable) if sys.executable.startswith(os.getcwd()) else sys.executable
        model = flags.triton_model_name + ("" if flags.primary_format == "nemo" else "_nemo")
        key = "" if flags.api_key is None else " --api_key KEY"
        example = (
            f"{python} -m deploy.query --url http://{http.local_host}:{http.port}{key} "
            f'--model_name {model} --prompt "The capital of France is" --max_output_len 32'
        )
    facts["API key"] = "none" if flags.api_key is None else "required"
    return "\n".join(
        [
            f'Ready in {seconds:.1f} s: {flags.hf_model_id_path} as "{flags.triton_model_name}"',
            *(f"  {name:8} {fact}" for name, fact in facts.items() if fact),
            "Try it:",
            f"  {example}",
            "Ctrl-C stops the server.",
        ]
    )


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
