"""`agenerate`, `achat` and `astream`."""

import asyncio
import multiprocessing
import threading

import pytest

from tests.helpers import ids, random_prompts
from tests.toy_tokenizers import save_text_model
from tinyengine import SamplingParams

PATIENCE = 60  # seconds; it is reached only if the test fails
PROMPTS = random_prompts(9, 3, 20, 1, vocab_size=90)
MESSAGES = [{"role": "user", "content": "the then a"}]
PARAMS, ENDLESS = SamplingParams(max_tokens=30), SamplingParams(max_tokens=4000, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"), "byte_level")


@pytest.fixture(params=[{}, {"async_scheduling": True}], ids=["plain", "overlap"])
def llm(request, make_llm, folder):
    return make_llm(folder, **request.param)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def read(stream):
    return "".join([piece async for piece in stream])


def test_each_gives_what_its_plain_twin_does(llm, folder, expected):
    async def main():
        stream, samples = llm.astream(MESSAGES, PARAMS), {"n": 2, "temperature": 1, "seed": 0}
        calls = llm.agenerate(PROMPTS, PARAMS), llm.achat(MESSAGES, PARAMS), read(stream)
        batch, chat, text = await asyncio.gather(*calls)
        assert ids(batch) == expected(folder, PROMPTS, PARAMS)
        assert chat == stream.completion == llm.chat(MESSAGES, PARAMS) and text == chat.text
        assert await llm.agenerate("a", **samples) == llm.generate("a", **samples)
        assert await llm.agenerate([]) == []

    run(main())
    run(main())  # the LLM belongs to no event loop


def test_the_loop_runs_during_a_step_and_calls_share_a_batch(llm):
    update, go_on, sizes = llm.engine.scheduler.update_from_output, threading.Event(), []

    def held(plan, output):
        sizes.append(len(plan.scheduled))
        assert go_on.wait(PATIENCE)
        return update(plan, output)

    async def main():
        calls = asyncio.gather(*(llm.agenerate([n], max_tokens=80) for n in range(40)))
        await until(
            lambda: len(llm.frontend._dispatcher._inbox) + len(llm.frontend._dispatcher._live) >= 40
        )
        go_on.set()
        await calls

    llm.engine.scheduler.update_from_output = held
    run(main())
    assert max(sizes) == 40


def test_text_is_encoded_off_the_loop(llm):
    check, threads = llm.frontend.encoder._check_text, set()
    llm.frontend.encoder._check_text = lambda text: (
        threads.add(threading.current_thread()),
        check(text),
    )

    async def main():
        await asyncio.gather(llm.agenerate("a"), llm.achat(MESSAGES), read(llm.astream("a")))

    run(main())
    assert threads and threading.main_thread() not in threads


@pytest.mark.parametrize("kind", ["agenerate", "achat", "astream"])
def test_cancelling_frees_the_blocks_and_spares_other_calls(llm, folder, expected, kind):
    async def main():
        call = getattr(llm, kind)("a" if kind == "agenerate" else MESSAGES, ENDLESS)
        task = asyncio.ensure_future(read(call) if kind == "astream" else call)
        await until(lambda: llm.stats.generated_tokens)
        other = asyncio.ensure_future(llm.agenerate(PROMPTS, PARAMS))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert 0 not in llm.engine.scheduler.requests
        assert ids(await other) == expected(folder, PROMPTS, PARAMS)

    run(main())
    assert llm.stats.used_blocks == 0 and llm.stats.generated_tokens < 4000


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_stream_that_is_left(llm, how):
    async def main():
        stream = llm.astream("a", ENDLESS)
        await anext(stream)
        if how == "closed":
            await stream.aclose()
        else:
            del stream
            await until(lambda: not llm.frontend._dispatcher._live)
        assert llm.stats.used_blocks == 0 and llm.stats.generated_tokens < 4000

    run(main())


def test_calls_that_have_ended_are_not_kept_behind_a_long_one(llm):
    async def main():
        stream = llm.astream("a", ENDLESS)
        await anext(stream)
        for _ in range(5):
            await llm.agenerate("a", max_tokens=1)
        assert len(llm.frontend._async_calls._awaited) <= 1
        await stream.aclose()

    run(main())


def test_an_open_stream_does_not_hold_up_the_programs_exit(llm, monkeypatch):
    monkeypatch.setattr(threading.main_thread(), "is_alive", lambda: False)
    loop, stream = asyncio.new_event_loop(), llm.astream("a", ENDLESS)
    loop.run_until_complete(anext(stream))
    if thread := llm.frontend._async_calls._thread:
        thread.join()
    assert llm.stats.generated_tokens < 4000
    loop.run_until_complete(stream.aclose())
    loop.close()


def test_errors_reach_the_caller_and_the_engine_goes_on(llm, folder, expected, monkeypatch):
    async def main():
        with pytest.raises(ValueError, match="token id"):
            await llm.agenerate([999])
        with monkeypatch.context() as patch:
            patch.setattr(llm.engine.runner, "_decode", lambda window: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await read(llm.astream("a"))
        assert llm.stats.used_blocks == 0
        assert ids(await llm.agenerate(PROMPTS, PARAMS)) == expected(folder, PROMPTS, PARAMS)

    run(main())


def test_closing_ends_open_calls_and_the_thread(llm):
    async def main():
        calls = [llm.agenerate("a", ENDLESS), read(llm.astream("a", ENDLESS))]
        results = asyncio.gather(*calls, return_exceptions=True)
        await until(lambda: len(llm.frontend._dispatcher._live) == 2)
        llm.close()
        assert all("has been closed" in str(error) for error in await results)
        await until(lambda: "tinyengine" not in [thread.name for thread in threading.enumerate()])

    run(main())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_await(llm):
    def check():
        assert run(llm.agenerate("a", PARAMS)) == wanted

    wanted = llm.generate("a", PARAMS)
    check()
    run(until(lambda: llm.frontend._async_calls._thread is None))
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0


def test_they_work_in_a_notebook(folder, make_llm):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    code = f"""
import tinyengine
llm = tinyengine.LLM({str(folder)!r}, device="cpu", dtype="float64")
texts = [(await llm.agenerate("a")).text, (await llm.achat({MESSAGES})).text]
texts.append("".join([piece async for piece in llm.astream("a")]))
print(ascii(texts), end="")
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.NotebookClient(notebook, timeout=5 * PATIENCE, kernel_name="python3").execute()
    llm = make_llm(folder)
    wanted = [llm.generate("a").text, llm.chat(MESSAGES).text, llm.generate("a").text]
    assert notebook.cells[0].outputs[-1].text == ascii(wanted)
