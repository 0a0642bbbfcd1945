"""A coding agent or a person as coder and judge, through `task` and through MCP."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from mcp import Client, StdioServerParameters
from world import advice, kernel, run, start, status, world_fixture  # noqa: F401

SESSION = "séance 1"
AUTOKERNEL = [sys.executable, "-m", "autokernel"]


def task(*arguments, reply=None):
    """In a process of its own: the run holds this one's streams."""
    done = subprocess.run(
        [*AUTOKERNEL, "task", *arguments, SESSION, "--json"], input=reply, capture_output=True
    )
    return done.returncode, json.loads(done.stdout) if done.stdout else done.stderr.decode()


def beside_a_run(agent, begin):
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(agent)
        begin()
        return answers.result()


def test_an_agent_is_coder_and_judge(world):
    def agent():
        seen, known = [], []
        while (found := task("next", *known)[1])["state"] != "finished":
            if current := found["task"]:
                seen.append((current["role"], current["system"] is None))
                known += ["--known", current["system_id"]]
                reply = advice() if current["role"] == "judge" else kernel(len(seen))
                assert task("submit", "--id", current["id"], reply=reply.encode("utf-8-sig"))[0] == 0
        return seen

    seen = beside_a_run(agent, lambda: start("--llm", "external", "--minutes", 5, candidates=2))
    assert seen == [("coder", False), ("judge", False), ("coder", True)]
    report = status()
    assert (report["hotspots"][0]["best_speedup"], report["spent"]["dollars"]) == (pytest.approx(10 / 3), 0)


def test_the_wait_counts_against_minutes_and_a_late_reply_is_kept(world):
    assert "--minutes budget" in start("--llm", "external", "--minutes", 0.05, candidates=1).stderr
    assert status()["spent"]["minutes"] >= 0.05
    assert json.loads(run("task", "next", "--json", code=1).stdout)["state"] == "finished"
    assert "has finished" in run("task", "next", code=1).stdout
    assert "These wait: 1.1" in task("submit", "--id", "../1.1", reply=b"text")[1]
    assert "empty" in task("submit", "--id", "1.1", reply=b" ")[1]
    assert "autokernel resume" in task("submit", "--id", "1.1", reply=kernel(2).encode())[1]["message"]
    assert task("submit", "--id", "1.1", reply=kernel(3).encode())[0] == 2
    run("resume", "--minutes", 5)
    assert status()["hotspots"][0]["best_speedup"] == pytest.approx(10 / 4.5)


def test_other_sessions_have_no_tasks(world):
    start()
    assert "--llm external" in run("task", "next", code=2).stderr


def test_an_mcp_client_answers_tasks(world, tmp_path):
    async def agent():
        server = StdioServerParameters(
            command=sys.executable, args=[*AUTOKERNEL[1:], "mcp"], env=dict(os.environ)
        )
        async with Client(server) as client:
            refused = await client.call_tool("optimize", {"model": "missing.py", "session": "other"})
            assert refused.is_error and "missing.py is not a file" in refused.content[0].text
            while (found := (await client.call_tool("next_task", {"session": SESSION})).structured_content)[
                "state"
            ] != "finished":
                if found["task"]:
                    await client.call_tool(
                        "submit", {"task_id": found["task"]["id"], "reply": kernel(3), "session": SESSION}
                    )
            await client.call_tool("export", {"patch": "fast.patch", "session": SESSION})
            return (await client.call_tool("status", {"session": SESSION})).structured_content

    report = beside_a_run(
        lambda: asyncio.run(agent()), lambda: start("--llm", "external", "--minutes", 5, candidates=1)
    )
    assert report["hotspots"][0]["correct"] == 1
    assert "class ModelNew" in (tmp_path / "fast.patch").read_text()
