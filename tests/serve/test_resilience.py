"""Clients that leave, an engine that fails, and a crowd."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, on /v1/completions


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_only_slot(serve, stream):
    site = serve(sizes={"max_batch_size": 1})
    step = site.engine.step
    site.engine.step = lambda: time.sleep(0.05) or step()
    with site.begin(prompt="Once", ignore_eos=True, stream=stream):
        site.wait_for(lambda: any(job.pieces for job in list(site.engine.requests)))
        (running,) = site.engine.requests
        with site.begin(prompt="upon", stream=stream):
            site.wait_for(lambda: len(site.engine.requests) == 2)
        site.wait_for(lambda: list(site.engine.requests) == [running])
    site.wait_until_idle()
    assert running.completion.finish_reason == "cancelled"
    assert site.post(prompt="a", max_tokens=1).status_code == 200


def test_slow_tokenising_holds_up_nobody_else(site, llm, monkeypatch):
    entered, go_on, make_job = threading.Event(), threading.Event(), llm.frontend.make_requests

    def slowly(prompt, *rest, **options):
        if prompt == "slow":
            entered.set()
            assert go_on.wait(10)
        return make_job(prompt, *rest, **options)

    monkeypatch.setattr(llm.frontend, "make_requests", slowly)
    with site.begin(prompt="slow", max_tokens=1) as slow:
        assert entered.wait(10)
        assert site.post(prompt="a", max_tokens=1).status_code == 200
        go_on.set()
        assert b" 200 " in slow.recv(100)


def test_any_number_of_huge_prompts_leave_threads_for_the_others(site, llm, monkeypatch):
    entered, go_on, make_requests = threading.Event(), threading.Event(), llm.frontend.make_requests

    def slowly(prompt, *rest, **options):
        if len(prompt) > 1:
            entered.set()
            assert go_on.wait(20)
        return make_requests(prompt, *rest, **options)

    monkeypatch.setattr(llm.frontend, "make_requests", slowly)
    huge = [site.begin(prompt="a" * 200_000) for _ in range(40)]
    assert entered.wait(10)
    assert site.post(prompt="a", max_tokens=1).status_code == site.http.get("/health").status_code == 200
    for connection in huge:
        connection.close()
    go_on.set()
    site.wait_until_idle()


def test_tokenising_a_huge_prompt_lets_other_threads_run(llm):
    tokenising, n_turns = threading.Thread(target=llm.tokenizer.encode, args=["ab " * 200_000]), 0
    tokenising.start()
    while tokenising.is_alive():
        time.sleep(0.0005)
        n_turns += 1
    assert n_turns > 10  # if it held the interpreter's lock, there would be one or two


@pytest.mark.parametrize(
    "crowd", [{"prompt": "a", "n": 128}, {"prompt": "a", "num_beams": 16}, {"prompt": "a" * 120, "max_tokens": 1}]
)
def test_a_small_request_does_not_wait_for_a_large_one(serve, crowd):
    site, steps = serve(sizes={"max_batch_size": 4, "max_batch_tokens": 8}), []
    step = site.engine.step

    def hold_then_count():
        is_waiting = not steps and not any(request.prompt == [7] for request in site.engine.requests)
        if is_waiting and any(sequence.n_cached for sequence in site.engine.scheduler.sequences):
            return time.sleep(0.002) or []
        ran = step()
        steps.extend([] if is_waiting else [any(request.prompt == [7] for request in ran)])
        return ran

    site.engine.step = hold_then_count
    with site.begin(**{"max_tokens": 100, "ignore_eos": True} | crowd):
        site.wait_for(lambda: len(site.engine.requests) == crowd.get("n", 1))
        assert site.post(prompt=[7], max_tokens=1).status_code == 200
    assert steps[0]


def test_a_client_that_stops_reading_loses_its_place(serve):
    site = serve(limits={"max_queue": 128, "send_timeout": 1})
    body = {"prompt": "a" * 100, "n": 128, "stream": True, "echo": True, "logprobs": 20, "max_tokens": 20}
    with site.begin(**body):
        site.wait_for(lambda: site.http.get("/health").json()["queue"] == 128)
        site.wait_until_idle()
        assert site.post(prompt="a", max_tokens=1).status_code == 200


def test_a_failed_step_is_an_error_and_the_server_goes_on(site, monkeypatch):
    monkeypatch.setattr(site.engine.runner, "run", lambda plan: 1 / 0)
    with pytest.raises(openai.InternalServerError, match="division"):
        site.client.completions.create(model="tuned", prompt="a")
    with pytest.raises(openai.APIError, match="division"):
        list(site.client.completions.create(model="tuned", prompt="a", stream=True))
    monkeypatch.undo()
    assert site.post(prompt="a", max_tokens=1).status_code == 200


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_health_fails_with_the_engine(serve):
    site = serve()
    assert site.http.get("/health").json()["status"] == "ok"
    site.engine.step = lambda: 1 / 0
    assert site.post(prompt="a").status_code == 500
    site.server.thread.join(10)
    assert (site.http.get("/health").status_code, site.post(prompt="a").status_code) == (503, 503)


def test_500_requests_from_64_clients(serve, llm, caplog, monkeypatch):
    site = serve(sizes={"max_batch_size": 16, "kv_cache_tokens": 320})  # so few pages that some are pre-empted
    monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
    asks = [{"prompt": "Once upon"[: 1 + i] * 3, "seed": i, "temperature": i % 3} for i in range(7)]
    names = [None, "tuned"]
    expected = [[llm.generate(**ask, adapter_name=a, raw=True, max_new_tokens=6).text for ask in asks] for a in names]

    def visit(i):
        ask = asks[i % 7] | {"model": names[i // 10 % 2] or "owner/base", "max_tokens": 6}
        if i % 10 == 0:
            assert site.post(**ask | {"prompt": [-1]}).status_code == 400
        elif i % 10 == 1:
            site.begin(missing=i % 3, **ask).close()
        elif i % 10 == 2:
            with site.client.completions.create(**ask | {"max_tokens": 90}, stream=True) as stream:
                next(stream)
        else:
            reply = site.client.completions.create(**ask, stream=i % 2 == 0)
            chunks = list(reply) if i % 2 == 0 else [reply]
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected[i // 10 % 2][i % 7]

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(visit, range(500), timeout=120))
    site.wait_until_idle()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
