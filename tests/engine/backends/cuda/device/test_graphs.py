"""The host's side of the backend, with real kernels, on a stand-in for CUDA that is as strict as CUDA."""

import threading

import numpy as np
import pytest
import torch

from engine import DynamicInferenceEngine, SamplingParams
from engine.backends.cuda import first_start
from engine.backends.cuda.graphs import Graphs
from engine.backends.cuda.transfer import PAGE, Mirror
from engine.backends.torch.device import Device
from engine.execution import loading
from engine.models.checkpoint import Checkpoint
from tests.checkpoints import load_reference, reference_greedy, save_tiny
from tests.engine.backends.cuda.support import INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="a GPU needs no stand-in")

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
OPTIONS = {"device": "cpu", "backend": "cuda", "max_batch_size": 2, "max_step_tokens": 24, "kv_cache_bytes": 2**20}


def greedy(count, **options):
    return SamplingParams(num_tokens_to_generate=count, top_k=1, termination_id=-1, **options)


@pytest.fixture(scope="module")
def gpu(reference):
    """After the reference, as importing transformers needs torch's own classes."""
    from tests.engine.backends.cuda.strict_gpu import StrictGpu

    with pytest.MonkeyPatch.context() as patch:
        yield StrictGpu(patch)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), **SMALL)


@pytest.fixture(scope="module")
def reference(model):
    return load_reference(model)


@pytest.fixture(scope="module")
def engine(gpu, model, reference, tmp_path_factory):
    """Its draft model is the model with a shorter vocabulary. Only requests that step by themselves get drafts."""
    draft, folder = load_reference(model), tmp_path_factory.mktemp("draft")
    draft.resize_token_embeddings(500)
    draft.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        for check in ("_check_decoder", "_check_sampler"):  # they take the interpreter long, and have their own tests
            patch.setattr(first_start, check, lambda *arguments: None)
        # Without tokenizers, the sizes would have to agree.
        patch.setattr(loading, "open_draft_model", lambda checkpoint, source: Checkpoint(source))
        engine = DynamicInferenceEngine.from_pretrained(model, draft_model=str(folder), **OPTIONS)
    assert gpu.threads[0] == "MainThread" and gpu.threads[-1] == "tideloop-engine", "no warm-up on the steps' thread"
    with engine:
        yield engine


def finish(engine):
    results = {}
    while engine.has_unfinished_requests():
        results |= {result.request_id: result for result in engine.step_modern()["finished_request_records"]}
    return results


def test_decode_and_mixed_steps_are_one_upload_one_replay_and_one_wait(gpu, engine, reference):
    def counted_step():
        gpu.counts.clear()
        engine.step_modern()
        return dict(+gpu.counts)

    prompts = {"a": [7], "b": list(range(10, 30))}
    engine.add_request("a", prompts["a"], greedy(6))
    engine.step_modern()
    common = {"uploads": 1, "replays": 1, "downloads": 1, "waits": 1}
    assert counted_step() == common | {"launches": 2}  # the sampler's
    engine.add_request("b", prompts["b"], greedy(2))
    assert counted_step() == common | {"launches": 2}  # which launches the mixed step
    assert counted_step() == common | {"launches": 3}  # and this its head
    results = finish(engine)
    for name, count in (("a", 6), ("b", 2)):
        assert results[name].generated_tokens == reference_greedy(reference, prompts[name], count)


def test_a_draft_model_saves_steps_and_survives_sleep(gpu, engine, reference):
    engine.sleep(2)
    engine.wake_up()
    before = engine.stats()
    (result,) = engine.generate([[4, 3]], greedy(6))
    assert result.generated_tokens == reference_greedy(reference, [4, 3], 6)
    assert (
        engine.stats().accepted_tokens == engine.stats().drafted_tokens == 6 - (engine.stats().steps - before.steps) > 0
    )
    (result,) = engine.generate([[510]], greedy(3))  # a token that the draft model lacks
    assert result.generated_tokens == reference_greedy(reference, [510], 3)


def test_tables_and_edits_that_overflow_the_upload_buffer(gpu, engine, reference, monkeypatch):
    backend = engine._core.executor.backend
    monkeypatch.setattr(backend, "_inputs", Mirror(backend.device, PAGE))
    gpu.counts.clear()
    (expected,) = reference_greedy(reference, [7], 1)
    engine.add_request("a", [7], greedy(2, logit_bias=dict.fromkeys(range(515), -1.0) | {expected + 1: 90}))
    assert finish(engine)["a"].generated_tokens == [expected + 1] * 2
    engine.add_request("b", [7], greedy(2))
    assert finish(engine)["b"].generated_tokens == reference_greedy(reference, [7], 2)
    assert not gpu.counts["replays"]


def test_an_upload_waits_for_the_one_before(gpu):
    device = Device(torch.device("cpu"))
    with device.in_use():
        mirror = Mirror(device, PAGE)
        for size in (4, 3000, 4, 9000):
            first, second = mirror.upload([np.arange(4, dtype=np.int32) + size, np.arange(size, dtype=np.int32)])
        assert first.tolist() == [9000, 9001, 9002, 9003]
        assert second.tolist() == list(range(9000))


def capture(run):
    device = Device(torch.device("cpu"))
    graphs = Graphs(device)
    with device.in_use():
        graphs.capture([None], lambda bucket: run)
    return graphs


def test_a_second_engine_neither_captures_nor_frees_memory_during_a_capture(gpu):
    device, others = Device(torch.device("cpu")), []

    def run():
        if gpu.graph is not None:
            others.extend(threading.Thread(target=each) for each in (device.return_memory, lambda: capture(int)))
            for other in others:
                other.start()
                other.join(0.1)  # time to clash; one that waits its turn outlasts this

    capture(run)
    for other in others:
        other.join()
    assert len(others) == 2 and not gpu.counts["clashes"]


@pytest.mark.parametrize(
    "run", [lambda x: x.sum().item(), lambda x: x.tolist(), lambda x: x[x > 0], lambda x: x + torch.tensor([1.0])]
)
def test_the_stand_in_refuses_the_host_during_a_capture(gpu, run):
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="capturing"):
        capture(lambda: run(x))


def test_the_stand_in_replays_on_the_captured_addresses(gpu):
    held, out = {"x": (first := torch.ones(3))}, torch.zeros(3)
    graphs = capture(lambda: out.add_(held["x"] * 2))
    assert out.tolist() == [2] * 3  # from the run before the capture
    held["x"] = torch.zeros(3)
    first.fill_(5)
    graphs.replay(None)
    assert out.tolist() == [12] * 3
    del first
    with pytest.raises(RuntimeError, match="freed"):
        graphs.replay(None)
