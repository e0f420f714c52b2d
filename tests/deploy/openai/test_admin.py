"""Adapters by name, and the administration routes, on a real server with two models."""

import json
import os
import shutil

import openai
import pytest
from safetensors.torch import load_file, save_file

from deploy.health import Health
from deploy.metrics import Metrics
from deploy.openai import OpenAIServer
from deploy.openai.admin import folder as admin_folder
from deploy.openai.admin import routes
from deploy.served_models import ServedModel, ServedModels
from engine import SamplingParams
from tests.checkpoints import load_reference, reference_greedy, save_adapter, save_tiny
from tests.deploy.openai.support import HELLO, load, paused, serving
from tests.waiting import wait_until

KEY = {"Authorization": "Bearer key"}
PROMPT = [5, 6, 7]
ROUTES = {
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "sql"},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
    "/update_weights": {"path": "next"},
    **dict.fromkeys(("/sleep", "/wake_up", "/reset_prefix_cache"), {}),  # noqa: RUF024
    **dict.fromkeys(("/is_sleeping", "/weight_info")),
}


def greedy(reference):
    return reference_greedy(reference, PROMPT, 4, eos_token_id=None)


def changed_copy(model, folder, change):
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors["model.layers.0.mlp.down_proj.weight"])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("admin") / "folder"


@pytest.fixture(scope="module")
def expected(root, tiny_ids_model):
    """Fills the folder, and gives transformers' tokens with each thing in it."""
    adapters = {"sql": "all-linear", "poem": ["v_proj", "down_proj"]}
    tokens = {
        name: greedy(save_adapter(tiny_ids_model, root / name, target_modules=modules, lora_alpha=40))
        for name, modules in adapters.items()
    }
    save_adapter(save_tiny(root / "wide", hidden_size=96), root / "misfit", target_modules=["q_proj"])
    changed_copy(tiny_ids_model, root / "next", lambda weight: weight.mul_(-3))
    changed_copy(tiny_ids_model, root / "nan", lambda weight: weight.fill_(float("nan")))
    shutil.copytree(tiny_ids_model, root / "first")
    tokens |= {name: greedy(load_reference(root / name)) for name in ("first", "next")}
    assert len(set(map(tuple, tokens.values()))) == 4
    return tokens


@pytest.fixture(scope="module")
def api(root, expected, tiny_ids_model):
    with load(tiny_ids_model) as engine, serving(engine, api_key="key", admin_routes=True, admin_folder=root) as api:
        yield api


@pytest.fixture(scope="module")
def team(api, root, tiny_model, tmp_path_factory):
    """The engine of `api` as "ids", beside a chat model with the adapter "tuned"."""
    save_adapter(tiny_model, adapter := tmp_path_factory.mktemp("tuned"), target_modules="all-linear", lora_alpha=40)
    with load(tiny_model, max_seq_len=128, lora_adapters={"tuned": adapter}) as chat:
        engines = {"ids": api.engine, "chat": chat}
        models = ServedModels(ServedModel(name, [name], e, Health(e), Metrics(e)) for name, e in engines.items())
        with serving(models, api_key="key", admin_routes=True, admin_folder=root) as team:
            team.engine = chat
            yield team


def post(api, route, **body):
    return api.http.post(route, json=body or None, headers=KEY)


def call(api, path, **options):
    return api.http.request("GET" if ROUTES[path] is None else "POST", path, json=ROUTES[path], **options)


def refusal(reply):
    error = reply.json()["error"]
    return f"{reply.status_code} {error['param']}: {error['message']}"


def answer(api, model="llm"):
    body = {"temperature": 0, "max_tokens": 4, "return_token_ids": True, "ignore_eos": True}
    (choice,) = post(api, "/v1/completions", model=model, prompt=PROMPT, **body).json()["choices"]
    return choice["token_ids"], choice["weights_version"]


def load_adapter(api, name, path, **more):
    return post(api, "/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **more)


def test_the_routes_are_closed_by_default_and_behind_the_key(api):
    assert {call(api, path).status_code for path in ROUTES} == {401}
    with serving(api.engine, api_key="key") as closed:
        assert {refusal(call(closed, path, headers=KEY)) for path in ROUTES} == {
            "403 None: this route is closed unless the server is started with --admin_routes"
        }
    with serving(api.engine, api_key="key", admin_routes=True) as without_folder:
        for path in ("/v1/load_lora_adapter", "/update_weights"):
            assert "403 None: this route reads files" in refusal(call(without_folder, path, headers=KEY))
    with pytest.raises(ValueError, match="admin_routes needs an api_key"):
        OpenAIServer(api.engine, admin_routes=True)


def test_an_adapter_is_loaded_listed_chosen_replaced_and_unloaded(api, root, expected):
    assert load_adapter(api, "org/a", "sql").status_code == 200
    assert [(each.id, each.to_dict().get("parent")) for each in api.client.models.list()][-1] == ("org/a", "llm")
    assert (answer(api, "org/a")[0], answer(api)[0]) == (expected["sql"], expected["first"])
    assert "loaded already" in refusal(load_adapter(api, "org/a", "poem"))
    assert "another base model" in refusal(load_adapter(api, "org/a", "misfit", load_inplace=True))
    assert answer(api, "org/a")[0] == expected["sql"]
    assert load_adapter(api, "org/a", root / "poem", load_inplace=True).status_code == 200
    assert answer(api, "org/a")[0] == expected["poem"]
    unknown = refusal(post(api, "/v1/completions", model="b", prompt=PROMPT))
    assert unknown == "404 model: model 'b' does not exist; this server has llm, org/model, org/a"
    for model in (None, "llm"):
        unknown = refusal(post(api, "/v1/unload_lora_adapter", lora_name="b", model=model))
        assert unknown.startswith("404 lora_name: lora_name 'b' is unknown") and "org/a" in unknown
    assert post(api, "/v1/unload_lora_adapter", lora_name="org/a").status_code == 200
    with pytest.raises(openai.NotFoundError):
        api.client.models.retrieve("org/a")


def test_every_generating_route_runs_the_adapter_and_reports_the_version(team):
    client, settings = team.client, {"model": "tuned", "temperature": 0}
    tuned, plain = (
        team.engine.chat(HELLO, SamplingParams(top_k=1, num_tokens_to_generate=16, lora_name=name)).message["content"]
        for name in ("tuned", None)
    )
    chat = client.chat.completions.create(messages=HELLO, max_tokens=16, **settings)
    assert (chat.model, chat.choices[0].message.content, chat.choices[0].weights_version) == ("tuned", tuned, 0)
    chunks = [
        each.choices[0]
        for each in client.chat.completions.create(messages=HELLO, max_tokens=16, stream=True, **settings)
    ]
    assert "".join(each.delta.content or "" for each in chunks) == tuned != plain
    assert [each.finish_reason for each in chunks if "weights_version" in each.to_dict()] == ["length"]
    response = client.responses.create(input=HELLO, max_output_tokens=16, **settings)
    assert (response.model, response.output_text, response.weights_version) == ("tuned", tuned, 0)
    assert post(team, "/tokenize", model="tuned", prompt="Hello").json()["max_model_len"] == 128


def test_new_weights_are_served_under_a_new_version_and_bad_ones_change_nothing(api, expected):
    version = api.engine.weights_version
    assert post(api, "/update_weights", path="next").json()["weights_version"] == version + 1
    for path, named in (("nan", "down_proj"), ("wide", "hidden_size"), ("sql", "adapter")):
        assert (message := refusal(post(api, "/update_weights", path=path))).startswith("400 path") and named in message
    assert answer(api) == (expected["next"], version + 1)
    assert call(api, "/weight_info", headers=KEY).json()["weight_version"] == str(version + 1)
    assert f"tideloop_weights_version {version + 1}.0" in api.http.get("/metrics").text

    assert post(api, "/sleep?level=2").json() == {"status": "sleeping", "level": 2}
    assert post(api, "/update_weights", path="first").status_code == 200
    woken = [post(api, f"/wake_up?tags={tag}").json()["status"] for tag in ("weights", "kv_cache")]
    assert woken == ["sleeping", "awake"]
    assert answer(api) == (expected["first"], version + 2)


def test_one_model_sleeps_while_the_other_serves(team, expected):
    assert refusal(post(team, "/sleep")) == "400 model: model is required, as this server has ids, chat"
    assert "is an adapter; name its base model, chat" in refusal(post(team, "/sleep?model=tuned"))
    assert post(team, "/sleep?model=chat&mode=wait").status_code == 200
    asleep = [
        team.http.get(f"/is_sleeping?model={name}", headers=KEY).json()["is_sleeping"] for name in ("ids", "chat")
    ]
    assert asleep == [False, True] and answer(team, "ids")[0] == expected["first"]
    assert refusal(post(team, "/v1/completions", model="tuned", prompt="a")) == "503 None: the engine is asleep"
    assert team.http.get("/health").json()["models"] == {"ids": "ok", "chat": "the engine is asleep"}
    assert post(team, "/wake_up?model=chat&tags=weights&tags=kv_cache").json()["status"] == "awake"
    assert team.http.get("/health?model=tuned").status_code == 200


def test_an_adapters_name_means_one_thing_on_the_server(team):
    for name, named in (("tuned", "loaded already, on chat"), ("chat", "cannot be"), ("-1", "cannot be")):
        assert named in refusal(load_adapter(team, name, "sql", model="ids", load_inplace=True))
    assert refusal(load_adapter(team, "new", "sql")).startswith("400 model")


def test_the_prefix_cache_is_reset(api):
    def cached():
        return api.complete(list(range(3, 70)), max_tokens=1).usage.prompt_tokens_details.cached_tokens

    assert (cached(), cached() > 0) == (0, True)
    assert post(api, "/reset_prefix_cache").json() == {"success": True}
    assert cached() == 0


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/sleep?level=0", {}, "400 level: level should be greater than or equal to 1"),
        ("/sleep?mode=abort", {}, "400 mode: mode can only be 'wait'"),
        ("/sleep?lvl=2", {}, "400 lvl: lvl is not supported"),
        ("/sleep", {"level": 2}, "400 None: /sleep takes query parameters"),
        ("/sleep?model=other", {}, "404 model: model 'other' does not exist; this server has llm"),
        ("/wake_up?tags=cache", {}, "400 tags: tags can only be 'weights' or 'kv_cache'"),
        ("/reset_prefix_cache?reset_running_requests=true", {}, "400 reset_running_requests"),
        ("/update_weights?model=llm", {"path": "next"}, "400 model: model is not a query parameter"),
        ("/update_weights", {"update_info": {}}, "400 update_info: update_info is not supported"),
        ("/update_weights", {"path": "a\0"}, "400 path: path cannot be read"),
        ("/update_weights", {"path": "a" * 300}, "400 path: path cannot be read"),
        ("/v1/load_lora_adapter", {"lora_name": "", "lora_path": "sql"}, "400 lora_name"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "next"}, "400 lora_path"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused_by_name(api, path, body, named):
    assert refusal(post(api, path, **body)).startswith(named)
    assert not api.engine.is_sleeping() and not api.engine.adapters


def test_no_path_leads_out_of_the_folder(api, root, monkeypatch):
    """Each would load, if it were followed."""
    model, adapter = (shutil.copytree(root / name, root.with_name(f"folder-{name}")) for name in ("next", "sql"))
    monkeypatch.chdir(root.parent)
    version = api.engine.weights_version

    def variant(name, source, without=None):
        return shutil.copytree(source, root / name, ignore=without and shutil.ignore_patterns(without))

    (root / "model-link").symlink_to(model)
    (root / "adapter-link").symlink_to(adapter)
    for name, source, file in (("a", model, "model.safetensors"), ("b", adapter, "adapter_model.safetensors")):
        (variant(name, source, file) / file).symlink_to(source / file)
    for name, shard in (("relative", "../../folder-next/model.safetensors"), ("absolute", model / "model.safetensors")):
        index = {"weight_map": dict.fromkeys(load_file(model / "model.safetensors"), str(shard))}
        (variant(name, model, "*.safetensors") / "model.safetensors.index.json").write_text(json.dumps(index))
    config = variant("coded", model) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"Other": "org/name--code.Model"}}))
    (variant("nemo/weights", model).parent / "context").symlink_to(model)

    for path in (model, "../folder-next", "next/../../folder-next", "model-link", "../missing", "..", "a"):
        assert refusal(post(api, "/update_weights", path=str(path))).startswith("403 path"), path
    for path in ("relative", "absolute", "coded", "nemo/weights"):
        assert refusal(post(api, "/update_weights", path=path)).startswith("403 path: path leads"), path
    for path in (adapter, "../folder-sql", "adapter-link", "b"):
        assert refusal(load_adapter(api, "a", path)).startswith("403 lora_path"), path
    for path in ("folder-sql", "org/hub-id", "~"):  # in the working directory, on the hub, and at home
        assert "is not in the server's --admin_folder" in refusal(load_adapter(api, "a", path))

    config = variant("based", adapter) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(model)}))
    assert refusal(post(api, "/update_weights", path="based")).startswith("400 path")
    assert (api.engine.weights_version, api.engine.adapters) == (version, ())


def test_links_within_the_folder_are_followed_and_no_walk_is_endless(api, root, expected, monkeypatch):
    (root / "latest").symlink_to(odd := shutil.copytree(root / "sql", root / "odd"))
    (odd / "again").symlink_to(odd)
    (odd / "loop").symlink_to(odd / "loop")
    assert load_adapter(api, "a", "latest").status_code == 200 and answer(api, "a")[0] == expected["sql"]
    api.engine.unload_adapter("a")
    os.mkfifo(odd / "pipe")
    assert "odd/pipe, which is not a regular file" in refusal(load_adapter(api, "a", "odd"))
    monkeypatch.setattr(admin_folder, "MAX_ENTRIES", 2)
    assert "over 2 files" in refusal(load_adapter(api, "a", "sql"))


def test_changes_are_bounded_and_go_on_past_their_deadline(api, root, monkeypatch):
    monkeypatch.setattr(routes, "MAX_CHANGES", 2)
    with serving(api.engine, api_key="key", admin_routes=True, admin_folder=root, request_timeout=0.05) as hasty:
        with paused(api.engine):
            assert refusal(load_adapter(hasty, "a", "sql")).startswith("504 None: the change is still under way")
            assert refusal(load_adapter(hasty, "a", "poem")).startswith("409 lora_name")
            assert [post(hasty, "/reset_prefix_cache").status_code for _ in range(2)] == [504, 429]
            assert call(hasty, "/is_sleeping", headers=KEY).status_code == 200
        wait_until(lambda: api.engine.adapters == ("a",))
    api.engine.unload_adapter("a")
