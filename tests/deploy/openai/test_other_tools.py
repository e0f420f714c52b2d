"""lm-eval and schemathesis, against a server of our own. Neither reaches any other host."""

import json

import datasets
import lm_eval
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from schemathesis import GenerationMode

from tests.deploy.openai.support import HELLO, load, serving

QUESTIONS = [
    ("What do bees make?", ["honey", "a quiet noise", "bricks"], 0),
    ("Which is a colour?", ["Tuesday", "crème brûlée", "green"], 2),
    ("How many legs has a spider?", ["two", "eight", "a hundred and one"], 1),
    ("What is frozen water called?", ["ice", "steam", "sand"], 0),
    ("Where does the sun rise?", ["in the west", "in the east", "underground"], 1),
    ("Which of these flies?", ["a stone", "a whale", "a sparrow"], 2),
]


@pytest.fixture(scope="module")
def api(tiny_model):
    engine = load(tiny_model, dtype="float32", max_seq_len=96)
    with engine, serving(engine, triton_problem=lambda: None) as api:
        yield api


def score(model):
    """Accuracy, and each option's log-likelihood and whether it is the greedy answer."""
    rows = datasets.Dataset.from_list([dict(zip(("text", "options", "right"), row, strict=True)) for row in QUESTIONS])
    task = {
        "task": "quiz",
        "custom_dataset": lambda **metadata: datasets.DatasetDict(test=rows),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{text}}\nAnswer:",
        "doc_to_choice": "options",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    report = lm_eval.evaluate(model, TaskManager(include_defaults=False).load([task]), bootstrap_iters=0)
    likelihoods, greedy = zip(
        *(pair for row in report["samples"]["quiz"] for pair in row["filtered_resps"]), strict=True
    )
    return report["results"]["quiz"]["acc,none"], likelihoods, greedy


def test_lm_eval_scores_the_same_through_the_api_as_through_transformers(api, tiny_model):
    accuracy, likelihoods, greedy = score(HFLM(tiny_model, dtype="float32", device="cpu", batch_size=6))
    assert len(likelihoods) == 18
    ours = score(LocalCompletionsAPI(f"{api.url}/v1/completions", model="llm", batch_size=6))
    assert ours == (accuracy, pytest.approx(likelihoods, abs=1e-3), greedy)


GOOD_BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
}


@pytest.mark.parametrize("path", GOOD_BODIES)
def test_schemathesis_finds_no_server_error(api, path):
    operation = schemathesis.openapi.from_dict(api.http.get("/openapi.json").json())[path]["POST"]
    statuses = set()

    @settings(max_examples=10, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(GenerationMode.POSITIVE) | operation.as_strategy(GenerationMode.NEGATIVE))
    def call(case):
        statuses.add(case.call(api.url).status_code)
        # One bad field hides the others, so each is also sent in a good body.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            body = json.dumps(GOOD_BODIES[path] | {name: value}, default=str)
            statuses.add(api.http.post(path, content=body, headers={"Content-Type": "application/json"}).status_code)

    call()
    assert statuses - {404} == {200, 400}


def test_schemathesis_finds_no_server_error_on_the_other_routes(api):
    document = api.http.get("/openapi.json").json()
    schema = schemathesis.openapi.from_dict(document)
    operations = [schema[path]["GET"] for path, methods in document["paths"].items() if "get" in methods]
    statuses = set()

    @settings(max_examples=40, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy() for operation in operations]))
    def call(case):
        statuses.add(case.call(api.url).status_code)

    call()
    assert statuses - {403} == {200, 404}
