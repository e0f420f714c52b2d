"""The launcher's flags, NeMo's included, and what they load."""

import contextlib
import io
import re
import shutil
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deploy import ServerError
from deploy.cli.engine_flags import load_engine
from deploy.launcher import ports
from deploy.launcher.flags import build_parser, parse_flags
from tests.serving import REPOSITORY
from triton_models.llm import FORMATS


@pytest.fixture(autouse=True, scope="module")
def no_port_is_tried():
    with mock.patch.object(ports, "_is_free", return_value=True):
        yield


def parse(line, model="model"):
    return parse_flags(["-hp", str(model), *line.split()], "serve")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--no_such_flag", "--no_such_flag"),
        ("--engine turbo", "--engine"),
        ("--max_batch_size 0", "--max_batch_size"),
        ("--prefix_cache_bytes -1", "--prefix_cache_bytes"),
        ("--request_timeout nan", "--request_timeout"),
        ("--request_timeout 0", "--request_timeout"),
        ("--drain_timeout -1", "--drain_timeout"),
        ("--triton_port 70000", "HTTP port must be from 1 to 65535"),
        ("--server_port 8001", "gRPC and OpenAI cannot share port 8001"),
        ("--triton_model_name ../llm", "triton_model_name"),
        ("--triton_model_name " + "n" * 129, "1 to 128 letters"),
        ("--triton_http_address ::1", "IPv4 address or a host name"),
        ("--server_address é..", "IPv4 address or a host name"),
        ("--drain_timeout 10000001", "from 0 to 10000000 seconds"),
        ("--api_key " + "k" * 1025, "1 to 1024 printable"),
        ("--api_key=", "api_key must be"),
        ("--api_key=clé", "api_key must be"),
        ("-t summarization", "text-generation"),
        ("-mc /checkpoints/gpt", "'model' and '/checkpoints/gpt' were given"),
        ("other", "'model' and 'other' were given"),
        ("-pps 0", "--pipeline_model_parallel_size"),
        ("-mf onnx", "--model_format"),
        ("-mpi model -lc a b", "--lora_ckpt can name only one adapter"),
        ("--lora_adapters sql", "must be a name, = and a path"),
        ("--lora_adapters a=b --lora_adapters a=c", "two adapters are called a"),
        ("--lora_adapters llm=b", "an adapter cannot be called llm"),
        ("--lora_adapters a=b --add_model n=m --lora_adapters a=b", "an adapter cannot be called a"),
        ('--lora-modules {"name":"a"}', "must have a name, a path"),
        ("--admin_routes", "admin_routes needs an api_key"),
        ("--admin_folder .", "admin_folder needs admin_routes"),
        ("--admin_routes --api_key k --admin_folder /no/such", "admin_folder must be a folder"),
        ("-q awq", "-q: invalid choice: 'awq'"),
        ("-cog 2", "--cpu_offload_gb: cannot apply"),
        ("--kv-cache-dtype fp8", "--kv_cache_dtype: cannot apply"),
        ('--speculative-config {"method":"ngram"}', "--speculative_model: cannot apply: on a CPU, use --speculation"),
        ("--num-speculative-tokens 5", "cannot apply: on a CPU, --speculation chooses"),
        ("--chat-template t.jinja", "--chat_template: cannot apply"),
        ("--rope-scaling yarn", "--rope_scaling: is not valid JSON"),
        ('--hf-overrides {"hidden_size":8}', "--hf_overrides: cannot change hidden_size"),
        ("--tokenizer-revision v1", "cannot apply: --revision applies"),
        ("--cuda_visible_devices 0,1", "CUDA_VISIBLE_DEVICES"),
        ("--max-model-len 0", "--max_model_len: must be a whole number"),
        ("--port 1 -sp 2", "--port 1 contradicts --server_port 2"),
        ("--port 0", "OpenAI port must be from 1 to 65535"),
        ("--port 9 -trp 9", "HTTP and OpenAI cannot share port 9"),
        ("--port 9 -tha é..", "IPv4 address or a host name"),
        ("--cors_origins example.com", "got 'example.com'"),
        ("--allowed-origins [a]", "not a valid JSON list"),
        ("-nn 2", "needs --ray_address"),
        ("-ng 4 -tps 3", "give 4 GPUs"),
        ("-ng 1 --data_parallel_size 2", "give 1 GPUs"),
        ("-dvm cpu --device cuda", "contradicts"),
    ],
    ids=lambda text: text[:32],
)
def test_a_bad_flag_is_one_line(line, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ") and named in message


def test_nemos_flags_are_taken_and_those_without_effect_say_so():
    applied = "-tmn a -tmv 2 -trp 1 -tha 0.0.0.0 -mbs 8 -dm -t text-generation -dvm cpu -td float32 -trc -sp 2"
    flags = parse(f"{applied} -imsl 99 -pps 1 -emps 1 -cps 1 --expert_tensor_parallel_size 1 -nn 1")
    assert (flags.notes, flags.device, flags.max_seq_len, flags.server_address) == ([], "cpu", 99, "0.0.0.0")
    for line in (
        *("-tpp auto", "-dvm balanced", "-mt gpt", "-mb 2", "-nlfps 1", "-nllps 1", "-cg", "-fd", "-lc", "-eps"),
        *("-lps", "--legacy_model_format", "--sequence_parallel", "--no-sequence_parallel"),
        *("-pps 2", "--pipeline_parallelism_size 2", "-emps 2", "-cps 2", "--expert_tensor_parallel_size 2"),
        *("-mf megatron", "-srs True", "-ofr True", "-s 1", "-ee", "--enable-auto-tool-choice", "--num_cpus 8"),
    ):
        (note,) = parse(line).notes
        assert "has no effect: " in note


@pytest.mark.parametrize(
    ("line", "split", "copies"),
    [
        ("-tps 2", 2, None),
        ("--tensor_parallelism_size 2 --pipeline_parallelism_size 2 -ng 4", 2, 2),
        ("-ng 4", 4, 1),
        ("-ng 4 -tps 2", 2, 2),
        ("-ng 4 --data_parallel_size 4", 1, 4),
        ("-ng 4 -nn 2 --ray_address auto", 4, 2),
    ],
)
def test_gpu_counts_become_parallel_sizes(line, split, copies):
    flags = parse(line)
    assert (flags.tensor_parallel_size, flags.data_parallel_size) == (split, copies)


@pytest.mark.parametrize(
    ("line", "names"),
    [("m", "m llm"), ("-hp m", "llm m"), ("m -tmn a", "a m"), ("m --served_model_name a", "a llm m"), ("llm", "llm")],
)
def test_a_model_given_as_in_vllm_is_listed_first_by_its_id(line, names):
    assert parse_flags(line.split(), "serve").openai_names == names.split()


def test_the_model_can_be_named_in_each_programs_way(capsys):
    for line in ("m", "--port 9 m", "--model m", "--model_path m", "-mc m", "-mpi m", "m --hf-model-id-path=m"):
        assert parse_flags(line.split(), "serve").hf_model_id_path == "m"
    with pytest.raises(SystemExit, match="2"):
        parse_flags([], "serve")
    assert "give a model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--max-model-len 9 --max-num-seqs=3 --max-num-batched-tokens 7 --dtype half -tp 2 -dp 3 --tokenizer t",
            "--max_seq_len 9 -mbs 3 --max_step_tokens 7 -td float16 -tps 2 --num_replicas 3 --tokenizer_id_path t",
        ),
        (
            '--host localhost --allowed-origins ["http://a","*"] --no-enable-prefix-caching --disable-log-requests',
            "-sa localhost --cors_origins http://a * --prefix_cache_bytes 0 --no_request_log",
        ),
        (
            "--tool-call-parser a --reasoning-parser b --kv-cache-memory-bytes 5 -cog 0 --kv-cache-dtype auto -pp 1",
            "--tool_format a --reasoning_format b --kv_cache_bytes 5",
        ),
        ('--lora-modules a=b {"name":"c","path":"d=e","base_model_name":"m"}', "--lora_adapters a=b c=d=e"),
        ('--hf-overrides {"rope_parameters":{"factor":2}}', '--rope_scaling {"factor":2}'),
        (
            "-trt 60 -sha localhost --service_port 9 --num_replicas 2 --model_id a/b --generation-config",
            "--request_timeout 60 -sa localhost -sp 9 -dp 2 --served_model_name a/b --generation_config auto",
        ),
    ],
)
def test_other_programs_names_set_our_flags(theirs, ours):
    assert parse(theirs) == parse(ours) != parse("")


def test_the_short_forms_of_nemos_vllm_script_keep_their_meaning():
    flags = parse("-mpi m -t tok -lc lora -sp 4 -gmu 0.5 -dt float32")
    assert (flags.tokenizer_id_path, flags.hf_peft_model_id_path, flags.server_port) == ("tok", "lora", 8080)
    assert (flags.primary_format, flags.gpu_memory_utilization, flags.torch_dtype) == ("nemo_vllm", 0.5, "float32")
    assert [note.split()[0] for note in flags.notes] == ["--swap_space", "--hf_model_id_path"]
    flags = parse("-mpi m -hfp source")
    assert (flags.hf_model_id_path, flags.tokenizer_id_path) == ("m", "source")


def test_triton_moves_aside_for_port_and_for_another_server(monkeypatch):
    busy = set()
    monkeypatch.setattr(ports, "_is_free", lambda address, port: port not in busy)

    def chosen(line):
        flags = parse(line)
        return [listener.port for listener in flags.listeners], flags.triton_moved is not None

    assert chosen("--port 9000") == ([8000, 8001, 8002, 9000], False)
    assert chosen("--port 8000") == ([8100, 8101, 8102, 8000], True)
    assert chosen("--port 8002 -trp 7000") == ([7000, 8101, 8102, 8002], True)
    assert chosen("--port 8000 -trp 7000") == ([7000, 8001, 8002, 8000], False)
    busy.update([8000, 8100, 8101, 8102])
    assert chosen("--port 8001") == ([8200, 8201, 8202, 8001], True)
    assert chosen("") == ([8000, 8001, 8002, 8080], False)


def test_the_key_comes_from_the_flag_or_else_the_environment(monkeypatch):
    monkeypatch.setenv("TIDELOOP_API_KEY", "from-environment")
    assert (parse("").api_key, parse("--api_key given").api_key) == ("from-environment", "given")
    assert "from-environment" not in build_parser().format_help()


FLAGS = sorted({name for action in build_parser()._actions for name in action.option_strings} - {"-h", "--help"})
VALUES = st.integers(-1, 4).map(str) | st.floats().map(str) | st.text(max_size=3) | st.just("9" * 5000)
GPU_COUNTS = st.tuples(st.sampled_from(["-ng", "-nn", "-tps", "--data_parallel_size"]), st.integers(1, 4))


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(FLAGS), VALUES) | GPU_COUNTS, max_size=3))
def test_any_flags_are_taken_or_refused_in_one_line(pairs):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            flags = parse_flags(["-hp=model", "--ray_address=auto", *(f"{name}={value}" for name, value in pairs)], "x")
        except SystemExit as stop:
            assert stop.code == 2 and re.fullmatch("error: .+\n", errors.getvalue())
            return
    if flags.num_gpus:
        assert flags.tensor_parallel_size * flags.data_parallel_size == flags.num_gpus * flags.num_nodes


def test_the_longest_key_and_name_and_every_format_are_taken():
    for name in FORMATS:
        assert parse(f"--api_key {'k' * 1024} -tmn {'n' * 128} --primary_format {name}").primary_format == name


def test_the_manual_has_every_flag():
    manual = (REPOSITORY / "docs/serving.md").read_text()
    assert [name for name in FLAGS if f"`{name}`" not in manual] == []


def test_flags_reach_the_engine(tiny_ids_model):
    flags = parse("--engine static -td float32 --prefix_cache_bytes 0 --num_threads 1 -trc", tiny_ids_model)
    with load_engine(flags) as engine:
        config = engine.config
        assert type(engine).__name__ == "StaticInferenceEngine"
        assert (config.dtype, config.prefix_cache_bytes, config.trust_remote_code) == ("float32", 0, True)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--backend abacus", "abacus"),
        ("--revision v1", "revision cannot apply"),
        ('--rope_scaling {"type":"yarn"}', "needs factor"),
        ("--gpu_memory_utilization 1.5", "gpu_memory_utilization"),
        ("--tokenizer_id_path /no/such/tokenizer", "/no/such/tokenizer"),
        ("--hf_peft_model_id_path /no/such/adapter", "/no/such/adapter"),
    ],
)
def test_what_the_engine_refuses_is_a_server_error(tiny_ids_model, line, named):
    with pytest.raises(ServerError, match=named):
        load_engine(parse(line, tiny_ids_model))


def test_a_truncated_checkpoint_is_a_server_error_that_names_the_file(tiny_ids_model, tmp_path):
    weights = shutil.copytree(tiny_ids_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    with pytest.raises(ServerError, match=r"model\.safetensors"):
        load_engine(parse("", weights.parent))
