"""Several models in the launcher's flags and in its config file, and how they share the machine."""

import json
from argparse import Namespace

import pytest

from deploy import ServerError, serve_triton
from deploy.launcher import sharing
from deploy.launcher.flags import parse_flags
from deploy.launcher.logs import Console
from deploy.launcher.model_flags import TRITON_SUFFIXES, models_of
from triton_models.llm import FORMATS

TEAM = """\
server_port: 9000
max-seq-len: 512
trust_remote_code: yes
models:
  chat: &base
    model: org/chat
    speculation: off
    revision: 1.10
    served_model_name: [big, no]
    rope_scaling: {rope_type: yarn, factor: 4}
    lora_adapters: {sql: adapters/sql}
  small:
    <<: *base
    served_model_name: null
    lora_adapters: [{name: poems, path: p}]
    max_seq_len: 64
    trust_remote_code: false
    enable_prefix_caching: false
  third: org/other
"""


def parse(line):
    return parse_flags(line.split(), "serve")


def values(flags, *names):
    return [tuple(getattr(model, name) for name in names) for model in models_of(flags)]


def refusal(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    (message,) = capsys.readouterr().err.splitlines()
    return message


def test_flags_belong_to_the_model_before_them():
    flags = parse("m -imsl 9 -trt 5 --add_model b=n -q int8 -cg --add-model=c=m")
    assert values(flags, "triton_model_name", "max_seq_len", "quantization", "request_timeout", "openai_names") == [
        ("llm", 9, None, 5, ["m", "llm"]),
        ("b", None, "int8", 5, ["b", "n"]),
        ("c", None, None, 5, ["c"]),
    ]
    assert [note[:23] for note in flags.notes] == ["b: --enable_cuda_graphs"]


def test_flags_before_any_model_belong_to_all():
    flags = parse("-imsl 9 -ng 2 --add_model a=m --add_model b=n -imsl 7")
    assert values(flags, "hf_model_id_path", "max_seq_len", "tensor_parallel_size") == [("m", 9, 2), ("n", 7, 2)]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--add_model m", "must be a name, = and a path"),
        ("--add_model a/b=m", "the model a/b: triton_model_name must be"),
        ("--add_model a=m n", "the model a: 'n' and 'm' were given"),
        ("--add_model a=m -sp 9", "the model a: --server_port is for the whole server"),
        ("--add_model a=m -tmn b", "would rename it"),
        ("-tmn b --add_model a=m", "--triton_model_name names one model"),
        ("m --add_model llm=n", "two models are called llm"),
        ("m --add_model llm_stream=n", "llm and llm_stream would both have the name llm_stream"),
        ("m --served_model_name b --add_model b=n", "llm and b would both have the name b"),
        ("--config /no/such.yaml", "cannot read /no/such.yaml: No such file"),
    ],
)
def test_bad_models_are_one_line(line, named, capsys):
    assert named in refusal(line, capsys)


def test_every_triton_suffix_is_checked_for_clashes():
    assert {wire.suffix for wire in FORMATS.values()} <= set(TRITON_SUFFIXES)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_sets_what_its_flags_would(tmp_path, encoding, newline):
    (config := tmp_path / "team.yaml").write_text(TEAM, encoding, newline=newline)
    flags = parse(f"--config {config} -imsl 256 --add_model last=m")
    yarn = {"rope_type": "yarn", "factor": 4}
    assert flags.server_port == 9000
    assert values(flags, "lora_adapters")[:3] == [({"sql": "adapters/sql"},), ({"poems": "p"},), (None,)]
    assert values(flags, "openai_names", "max_seq_len", "trust_remote_code", "prefix_cache_bytes") == [
        (["big", "no", "chat", "org/chat"], 256, True, None),
        (["small"], 64, False, 0),
        (["third", "org/other"], 256, True, None),
        (["last", "m"], 256, True, None),
    ]
    assert values(flags, "speculation", "revision", "rope_scaling")[:3] == [("off", "1.10", yarn)] * 2 + [(None,) * 3]


def test_a_json_file_may_have_tabs_and_a_home_folder_and_gives_way_to_a_typed_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = {"model": "m", "api_key": "k", "admin_routes": True, "admin_folder": "~", "models": {"b": "n"}}
    (config := tmp_path / "team.json").write_text(json.dumps(settings, indent="\t"))
    flags = parse(f"typed --config {config}")
    assert (values(flags, "hf_model_id_path"), flags.admin_folder) == ([("typed",), ("n",)], str(tmp_path))


def test_vllms_flat_config_file_serves_one_model(tmp_path):
    (config := tmp_path / "vllm.yaml").write_text("model: m\nmax-model-len: 9\nserved-model-name: a")
    assert vars(parse(f"--config {config}")) == vars(parse("--model m -imsl 9 --served_model_name a")) | {
        "config": str(config)
    }


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (b"# nothing", "is empty"),
        (b"- a", "line 1: the file must hold lines"),
        (b"models:\n  - a", "line 2: models must hold a line `NAME:`"),
        (b"models:\n  a: [m]", "line 2: a must hold a model"),
        (b"models:\n  a:\n  b: m", "line 2: model has no value"),
        (b"models:\n  a: m\n  a: n", "line 3: a is given twice"),
        (b"max_seq_len: 8\nmax-seq-len: 9", "line 2: max-seq-len is given twice"),
        (b"models:\n  a: {max_seq_len: 8}", "the model a: give a model"),
        (b"models:\n  a: {model: m, server_port: 9}", "the model a: --server_port is for the whole server"),
        (b"model: m\nmax_seq_ln: 8", "line 2: max_seq_ln is not a setting; did you mean max_seq_len?"),
        (b"model: m\nconfig: other.yaml", "line 2: config is not a setting"),
        (b"model: m\nmax_seq_len: 2,048", "line 2: argument --max_seq_len/-imsl"),
        (b"model: m\napi_key:", "line 2: api_key has no value"),
        (b"model: [m, n]", "line 1: model takes one value"),
        (b"model: m\ntrust_remote_code: 'false'", "line 2: trust_remote_code must be true or false"),
        (b"model: m\nrope_scaling: &a {x: *a}", "line 2: rope_scaling Circular"),
        (b"models:\n\ta: m", "line 2: this is not valid YAML"),
        (b"api_key: s3cret: x", "line 1: this is not valid YAML"),
        ("models:\n\xa0\xa0a: m".encode(), "line 2: this has a no-break space"),
        ("port:\xa09\nmodel: m".encode(), "line 1: this has a no-break space"),
        (b"model: m\0", "is not UTF-8 text"),
        (b"model: caf\xe9", "is not UTF-8 text"),
        (b"[" * 5000, "nests too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_file_is_one_line_that_names_the_place(tmp_path, text, named, capsys):
    (config := tmp_path / "team.yaml").write_bytes(text)
    assert named in (message := refusal(f"--config {config}", capsys)) and "s3cret" not in message


@pytest.mark.parametrize(
    ("line", "cores", "threads"),
    [
        ("a --add_model b=m --add_model c=m", 8, [3, 3, 2]),
        ("a --add_model b=m --add_model c=m", 2, [1, 1, 1]),
        ("a --num_threads 2 -dp 2 --add_model b=m -dp 2 --add_model c=m", 16, [2, 3, 6]),
        ("a --num_threads 9 --add_model b=m", 4, [9, 1]),
    ],
)
def test_cores_that_no_model_asks_for_are_split_evenly(line, cores, threads):
    sharing.share_cores(models := models_of(parse(line)), cores)
    assert [model.num_threads for model in models] == threads


def test_the_caches_on_a_cpu_split_what_one_would_take():
    line = "--device cpu --add_model a=m --kv_cache_memory_share 0.3 --add_model b=m --add_model c=m"
    sharing.share_machine(models := models_of(parse(f"{line} --add_model d=m --kv_cache_bytes 9")))
    assert [model.kv_cache_memory_share for model in models] == pytest.approx([0.3, 0.1, 0.1, None])
    with pytest.raises(ServerError, match=r"--kv_cache_memory_share add up to 0\.5 of 0\.5"):
        sharing.share_machine(models_of(parse(line.replace("0.3", "0.5"))))


def test_each_model_gets_its_share_of_what_its_gpus_had_free_at_the_start():
    wanted = [(None, range(2)), (0.5, range(1)), (None, range(1)), (None, range(1, 2)), (None, range(2, 3))]
    sharing.share_gpus(models := [(Namespace(gpu_memory_utilization=share), gpus) for share, gpus in wanted])
    free, taken = [1.0] * 3, []
    for model, gpus in models:
        taken.append(model.gpu_memory_utilization * min(free[gpu] for gpu in gpus))
        free = [each - taken[-1] * (gpu in gpus) for gpu, each in enumerate(free)]
    assert taken == pytest.approx([0.2, 0.5, 0.2, 0.45, 0.9])
    with pytest.raises(ServerError, match=r"on cuda:0 add up to 1\.2, which is more than 1"):
        sharing.share_gpus([(Namespace(gpu_memory_utilization=0.6), range(1)) for _ in range(2)])


def test_the_shares_reach_the_engines(tiny_ids_model):
    engines, line = [], f"--device cpu --add_model a={tiny_ids_model} --add_model b={tiny_ids_model} --num_threads 1"
    wanted = models_of(parse(line))
    serve_triton._load_models(wanted, engines, Console())
    with engines[0], engines[1]:
        assert [engine.config.kv_cache_memory_share for engine in engines] == [0.25, 0.25]
        assert engines[0].config.num_threads == max(1, sharing.host.usable_cores() - 1)


def test_with_no_model_loaded_the_error_has_every_cause():
    with pytest.raises(ServerError, match=r"a: .*'/no/a' is not a folder; b: .*backend must be"):
        serve_triton._load_models(models_of(parse("--add_model a=/no/a --add_model b=m --backend x")), [], Console())
