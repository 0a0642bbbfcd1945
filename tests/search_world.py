"""A session with the real scheduler, coders and planner. The kernels, the harness and the LLM are made up."""

import json
import random

from briefs import PROBLEM
from made_up import HARDWARE, REJECTED, hotspot, profile

from autokernel.agents.builtin import BuiltinCoder
from autokernel.bench.search.playing import ScratchLog
from autokernel.core.dialogue import Reply
from autokernel.core.evaluation import Evaluation, Evidence
from autokernel.core.events import Budget, Budgeted, Evaluated, Profiled, Proposed, Started
from autokernel.core.knob import Knob
from autokernel.core.measurement import Timing
from autokernel.core.settings import Settings
from autokernel.pipeline.session import Session
from autokernel.pipeline.status import describe
from autokernel.pipeline.work import Workshop
from autokernel.store.folder import SessionFolder

LLM = "openai/model"


class ToySpace:
    knobs = (
        Knob(name="matmul0.tile", values=("6", "4", "2", "8"), concern="compute"),
        Knob(name="matmul0.depth", values=("128", "64", "256"), concern="memory"),
        Knob(name="matmul0.prefetch", values=("off", "on"), concern="memory"),
        Knob(name="map.sharing", values=("even", "dynamic"), concern="threading"),
    )

    def __init__(self, brief):
        self._backend = brief.backend

    def source(self, choices):
        return f"# {self._backend} {sorted(choices.items())}"


def llm_kernel(mark, tunable=False):
    constants = "BLOCK = 32\nTUNABLE = {'BLOCK': [16, 32, 64, 128]}\n" * tunable
    return f"import torch\n{constants}class ModelNew(torch.nn.Module):\n    mark = {mark!r}\n"


class World:
    """`ran` is how far this machine gets: "timed", "interpreted" or "compiled"."""

    def __init__(self, folder, *, hotspots=None, candidates=24, scale=1, ran="timed", **settings):
        self.scale, self.ran, self.prompts = scale, ran, []
        times = {"eager_ms": 10 * scale, "floor_ms": scale}
        self.hotspots = hotspots or (
            hotspot("a", calls=3, **times),
            hotspot("b", **times),
            hotspot("ab", parts=("a", "b"), **times),
        )
        for each in self.hotspots:
            (folder / each.problem.file).write_text(PROBLEM)
        log = ScratchLog(
            Started(settings=Settings(model_path="model.py", **settings)),
            Budgeted(limits=Budget(candidates=candidates)),
            Profiled(profile=profile(*self.hotspots), patched_model=""),
        )
        self.session = Session(SessionFolder(folder), log)
        self.ledger = self.session.ledger
        self._workshop = Workshop(self.session, BuiltinCoder(ToySpace))

    @property
    def requests(self):
        return [event for event in self.session.log.events() if isinstance(event, Proposed)]

    def run(self, width=1, held=lambda request: False, after_event=lambda: None):
        """Keeps up to `width` requests open, and advances them in a random order, except those `held`."""
        order = random.Random(0)
        while True:
            ready = [work for work in self.ledger.open.values() if not held(work.request)]
            if len(self.ledger.open) < width and (request := self.session.scheduler.propose()):
                self.session.record(request)
            elif ready:
                self._advance(order.choice(ready))
            else:
                return self
            after_event()

    def move_to_other_hardware(self):
        self.ran, other = "timed", HARDWARE.model_copy(update={"name": "Another"})
        self.session.record(Profiled(profile=profile(*self.hotspots, hardware=other), patched_model=""))
        for candidate in self.ledger.unverified():
            evaluation = self.examine(self.session.log.get(candidate.draft.source), candidate.backend)
            self.session.record(Evaluated(number=candidate.number, evaluation=evaluation))

    def examine(self, source, backend):
        draw = random.Random(source)
        fault, ms, accumulators = draw.random(), draw.uniform(2, 9), draw.choice([1, 4, 16])
        if fault < (0.1 if self.ran == "compiled" else 0.25):
            return REJECTED
        return self.verdict(ms, backend, accumulators)

    def verdict(self, ms, backend="cpp", accumulators=4):
        timing = Timing(
            reference_ms=10 * self.scale, candidate_ms=ms * self.scale, speedup=10 / ms, interval=(1, 9)
        )
        return Evaluation(
            stage=None,
            reason="",
            ran=self.ran != "compiled",
            timing=timing if self.ran == "timed" else None,
            evidence=Evidence(backend=backend, launches=1, accumulators=accumulators),
        )

    def answer(self, prompt, number):
        if prompt.role == "coder":
            return f"```python\n{llm_kernel(number, tunable=number % 4 == 0)}```"
        insert = {"edit": "insert", "under": "root", "intention": f"Plan {number}"}
        edits = [
            insert | {"gain": 0.5, "difficulty": 0.2, "confidence": 0.9},
            {"edit": "prune", "node": "root"},
        ]
        return json.dumps(
            {"finding": "Slow.", "remedy": "Tile.", "edits": edits, "guidance": f"Tip {number}"}
        )

    def _advance(self, work):
        number = work.request.number

        def ask(prompt):
            self.prompts.append(prompt)
            return Reply(text=self.answer(prompt, number), dollars=0, input_tokens=1, output_tokens=1)

        if work.draft:
            evaluation = self.examine(self.session.log.get(work.draft.source), work.backend)
            step, texts = Evaluated(number=number, evaluation=evaluation), ()
        else:
            step, texts = self._workshop.next_work(work)(ask)
        for text in texts:
            self.session.log.put(text)
        self.session.record(step.model_copy(update={"seconds": (1 + number % 3) * self.scale}))


def state_of(session):
    """All that can be seen of a session: its status, what is open, and its next request."""
    return describe(session, running=False), list(session.ledger.open), session.scheduler.propose()
