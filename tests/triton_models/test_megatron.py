"""`MegatronLLMDeployable` and `vLLMExporter`: NeMo's arguments and methods, and what a subclass overrides."""

import asyncio
import contextlib
import dataclasses
import json
from types import SimpleNamespace

import peft
import pytest
import torch

from deploy.cli.engine_flags import load_engine
from deploy.errors import ServerError
from deploy.export import export
from deploy.launcher.flags import parse_flags
from engine import InvalidRequestError, SamplingParams
from tests.checkpoints import load_reference, reference_greedy
from tests.engine.models.megatron.support import FIXTURES, TOKENIZER, change_settings, copy_fixture, expected
from tests.serving import examples, request_tensors
from tests.triton_models.support import PROMPT, run, texts, vllm_tensors
from triton_models import Call, MegatronLLMDeployable, TritonError, vLLMExporter

NAME = "tp2_pp2_tied"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return copy_fixture(NAME, tmp_path_factory.mktemp("megatron"))


def megatron(root, kind=MegatronLLMDeployable, **options):
    options = {"params_dtype": torch.float32, "num_threads": 1, **options}
    return contextlib.closing(kind(megatron_checkpoint_filepath=root, **options))


@contextlib.contextmanager
def exporter(root, kind=vLLMExporter, **options):
    with contextlib.closing(kind()) as model:
        model.export(model_path_id=root, dtype="float32", num_threads=1, **options)
        yield model


def ask(deployable, tensors, name="llm"):
    """The last reply of one of its models, as the server takes it."""
    (model,) = [each for each in deployable.non_blocking_models("llm") if each.name == name]

    async def collect():
        return [reply async for reply in model.answer(Call(tensors))]

    return asyncio.run(collect())[-1]


def test_it_computes_what_megatron_did_and_names_the_arguments_without_effect(root, caplog):
    arguments = {"num_devices": 1, "num_nodes": None, "tensor_model_parallel_size": 1, "buffer_size_gb": 0.01}
    arguments |= {"pipeline_model_parallel_size": 2, "random_seed": 0, "account_for_loss_in_pipeline_split": False}
    with megatron(root, **arguments) as model:
        truth = expected(NAME)
        (result,) = model.generate([truth["prompt"]], SamplingParams(top_k=1, num_tokens_to_generate=12))
        assert result.generated_tokens == truth["generated"]
        config = model.engine.config
        assert (config.max_batch_size, config.kv_cache_bytes, config.max_seq_len) == (8, int(0.01 * 2**30), 256)
        assert [message.split()[0] for message in caplog.messages] == ["pipeline_model_parallel_size", "random_seed"]
        eos = model.tokenizer.eos_token
        assert model.remove_eos_token([f"a{eos}b{eos}c", "d"]) == [f"a{eos}b", "d"]
        with pytest.raises(RuntimeError, match="no torchrun"):
            model.generate_other_ranks()


def test_an_unset_length_is_at_most_4096(tmp_path, caplog):
    root = copy_fixture(NAME, tmp_path)
    change_settings(root, seq_length=8192, max_position_embeddings=8192)
    for options, length in (({}, 4096), ({"inference_max_seq_length": 5000}, 5000)):
        with megatron(root, **options) as model:
            assert model.engine.max_seq_len == length
    for line, length in (("-mc", 4096), ("-imsl 5000 -mc", 5000), ("-hp", 8192)):
        with load_engine(parse_flags([*line.split(), str(root)], "serve")) as engine:
            assert engine.max_seq_len == length
    with megatron(FIXTURES / NAME):
        assert len([message for message in caplog.messages if "has no tokenizer" in message]) == 1


def test_a_cut_shard_is_the_launchers_one_line(tmp_path):
    shard = min((root := copy_fixture(NAME, tmp_path)).rglob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-1000])
    with pytest.raises(ServerError, match=f"^.*{shard.name}.*$"):
        load_engine(parse_flags(["-mc", str(root)], "serve"))


@pytest.mark.parametrize(
    ("load", "options", "named"),
    [
        (megatron, {"num_layers": 3}, "num_layers cannot apply"),
        (megatron, {"model_type": "t5"}, "model_type"),
        (megatron, {"num_nodes": 2}, "num_nodes above 1 needs ray_address"),
        (megatron, {"num_devices": 4, "tensor_model_parallel_size": 3}, "give 4 GPUs"),
        (megatron, {"inference_max_seq_length": 9, "max_seq_len": 8}, "same setting but differ"),
        (megatron, {"inference_max_seq_length": 4096}, "limit is 256"),
        (megatron, {"primary_format": "onnx"}, "primary_format"),
        (exporter, {"cpu_offload_gb": 1}, "cpu_offload_gb"),
        (exporter, {"quantization": "awq"}, "quantization"),
        (exporter, {"task": "embedding"}, "task"),
        (exporter, {"model_format": "onnx"}, "model_format"),
        (exporter, {"colour": "red"}, "colour"),
    ],
)
def test_an_argument_that_cannot_apply_is_named(root, load, options, named):
    with pytest.raises(ValueError, match=named), load(root, **options):
        pass


def test_ray_infer_fn_takes_megatrons_inputs(root):
    with megatron(root) as model:
        prompt = model.apply_chat_template(CHAT)
        truth = run(model.engine, prompt, return_log_probs=True, top_n_logprobs=2)
        inputs = {"prompts": [CHAT], "apply_chat_template": True, "top_k": 1, "max_length": 6}
        reply = model.ray_infer_fn(inputs | {"compute_logprob": True, "n_top_logprobs": 2, "stop_words": None})
        assert reply["sentences"] == [truth.generated_text]
        assert reply["log_probs"][0].tolist() == pytest.approx(truth.generated_log_probs)
        assert json.loads(reply["top_logprobs"][0]) == truth.generated_top_n_logprobs
        (result,) = model.ray_infer_fn(inputs | {"text_only": False, "stop_words": [truth.generated_text]})["sentences"]
        assert (result.generated_text, result.finish_reason) == ("", "stop")
        assert model.ray_infer_fn({"compute_logprob": True}) == {"sentences": []}
        with pytest.raises(ValueError, match="does not support beams"):
            model.ray_infer_fn({"prompts": ["a"], "beams": 2})


class Bracketing(MegatronLLMDeployable):
    def generate(self, prompts, inference_params=None):
        if prompts == ["secret"]:
            return [SimpleNamespace(generated_text="No.")]
        if prompts == ["plain"]:
            inference_params = dataclasses.replace(inference_params, return_log_probs=False)
        results = super().generate(prompts, inference_params)
        for result in results:
            result.generated_text = f"<{result.generated_text}>"
        return results


def test_an_overridden_generate_answers_every_model(root):
    with megatron(root, Bracketing) as model:
        short, long = (run(model.engine, length=length, return_log_probs=True) for length in (3, 6))
        reply = ask(model, request_tensors([PROMPT] * 2, max_length=[3, 6], compute_logprob=True))
        assert texts(reply["sentences"]) == [f"<{short.generated_text}>", f"<{long.generated_text}>"]
        assert reply["log_probs"][1].tolist() == pytest.approx(long.generated_log_probs, abs=1e-5)
        for name in ("llm", "llm_stream", "llm_vllm"):
            assert texts(ask(model, request_tensors(["secret"]), name)["sentences"]) == ["No."]
        assert texts(ask(model, vllm_tensors("secret", stream=True), "llm_generate")["text_output"]) == ["No."]
        for prompt, named in (
            ("secret", "log_probs cannot"),
            ("plain", "log-probs cannot"),
            ("a" * 300, r"prompts\[0\]"),
        ):
            with pytest.raises(TritonError, match=named):
                ask(model, request_tensors([prompt], max_length=2, compute_logprob=True))


class Templating(MegatronLLMDeployable):
    def str_to_dict(self, json_str):
        return super().str_to_dict(json_str.replace("'", '"'))

    def apply_chat_template(self, messages, add_generation_prompt=True):
        return messages[0]["content"]

    def remove_eos_token(self, text):
        return [f"{each}!" for each in text]


def test_the_other_overridden_methods_answer_too(root):
    with megatron(root, Templating) as model:
        model.tokenizer.chat_template = None
        chat = str([{"role": "user", "content": PROMPT}])
        reply = ask(model, request_tensors([chat], max_length=6, apply_chat_template=True))
        assert texts(reply["sentences"]) == [run(model.engine).generated_text + "!"]
        with pytest.raises(TritonError, match=r"prompts\[0\] must be a JSON list"):
            ask(model, request_tensors(["{"], apply_chat_template=True))


def test_the_exporter_gives_what_its_triton_model_does(caplog):
    with pytest.raises(RuntimeError, match=r"call export\(\) first"):
        vLLMExporter().forward([PROMPT])
    with exporter(FIXTURES / NAME, hf_model_id=str(TOKENIZER), seed=1) as model:
        assert caplog.messages == ["seed has no effect: a seed belongs to a request, so send one with each"]
        truth = run(model.engine, return_log_probs=True)
        counts = {"max_tokens": 6, "n_log_probs": 2, "n_prompt_log_probs": 1}
        output, reply = model.forward([PROMPT, "a"], **counts), ask(model, request_tensors([PROMPT, "a"], **counts))
        assert output["token_ids"][0] == truth.generated_tokens
        assert output["prompt_token_ids"][0] == truth.prompt_tokens[1:]
        assert output["sentences"] == texts(reply["sentences"])
        for name in ("log_probs", "prompt_log_probs"):
            assert output[name].shape == reply[name].shape
            assert json.loads(output[name][0, 0]) == pytest.approx(json.loads(reply[name][0, 0]), abs=1e-5)

        inputs = {"prompts": [PROMPT, "a"], "max_tokens": 6, "compute_logprob": True, "n_top_logprobs": 1, "echo": True}
        reply = model.ray_infer_fn(inputs)
        assert reply["log_probs"][0] == pytest.approx(truth.prompt_log_probs + truth.generated_log_probs, abs=1e-5)
        assert list(map(len, reply["top_logprobs"])) == list(map(len, reply["log_probs"]))
        with pytest.raises(InvalidRequestError, match=r"^max_tokens"):
            model.forward([PROMPT], max_tokens=-1)
        with pytest.raises(ValueError, match="enable_lora"):
            model.forward([PROMPT], lora_model_name="any")


class Adapted(vLLMExporter):
    def forward(self, input_texts, **settings):
        return super().forward(input_texts, **settings, lora_model_name="tuned")


@pytest.mark.parametrize("needs_merging", [False, True])
def test_an_overridden_forward_answers_with_an_added_adapter(root, tmp_path, needs_merging):
    torch.manual_seed(0)
    modules = ["v_proj", "down_proj", *["lm_head"] * needs_merging]
    settings = peft.LoraConfig(r=2, lora_alpha=64, target_modules=modules, init_lora_weights=False)
    adapted = peft.get_peft_model(load_reference(export(root, tmp_path / "hf", progress=False)), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with exporter(root, Adapted, enable_lora=True) as model:
        with pytest.raises(ValueError, match="add_lora_models"):
            model.forward([PROMPT])
        model.add_lora_models("tuned", tmp_path / "adapter")
        plain = run(model.engine)
        tokens = reference_greedy(adapted, plain.prompt_tokens, 6, eos_token_id=None)
        reply = ask(model, request_tensors([PROMPT], max_tokens=6, return_output_ids=True))
        assert reply["output_ids"].tolist() == [tokens] != [plain.generated_tokens]
        assert (model.engine.adapters, model._adapted is None) == (((), False) if needs_merging else (("tuned",), True))
        # A setting that `forward` has no argument for still applies.
        tensors = vllm_tensors(PROMPT, {"temperature": 0, "stop_token_ids": tokens[:1]}, return_finish_reason=True)
        assert texts(ask(model, tensors, "llm_generate")["finish_reason"]) == ["stop"]


@pytest.mark.parametrize("name", ["MegatronLLMDeployable", "vLLMExporter"])
def test_the_manuals_example_runs(root, name, capsys):
    (code,) = [block for block in examples("migrating.md", "python") if name in block]
    exec(code.replace("checkpoints/llama", str(root)), {})
    assert capsys.readouterr().out.strip()
