"""Small sessions for the dashboard and the report, written event by event."""

from itertools import pairwise

import made_up

from autokernel.core import events
from autokernel.core.dialogue import Advice, Prompt, Reply
from autokernel.core.graph import Graph, Occurrence, Statement
from autokernel.core.settings import Settings
from autokernel.patch.kernel_files import Selection, kernel_files
from autokernel.pipeline.session import Session
from autokernel.store.folder import SessionFolder
from autokernel.store.log import Log

MARKUP = "</pre></script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><b>é</b>"


def source(tile, comment="a kernel"):
    return (
        "from autokernel.runtime import Program\n"
        f'SOURCE = r"""\n// {comment}\nconst int tile = {tile};\n"""\n'
        f"class ModelNew: ...  # {comment}\n"
    )


def profile(name="matmul", **changes):
    """x, matmul, softmax, matmul. The block is the first two, so it covers one of the two matmuls."""
    names = ("x", "mm", "softmax", "mm_1")
    statements = tuple(
        Statement(name=new, expression=f"aten.op({old})", reads=(old,), kind="compute")
        for old, new in pairwise(names)
    )
    graph = Graph(
        fingerprint="f0",
        calls=1,
        arguments=("x",),
        weights=(),
        written=(),
        statements=statements,
        outputs=("mm_1",),
    )

    def hotspot(id, share, *spans, parts=(), **more):
        places = tuple(
            Occurrence(
                graph="f0", members=names[a : b + 1], inputs=(names[a - 1],), weights=(), outputs=(names[b],)
            )
            for a, b in spans
        )
        made = made_up.hotspot(id, calls=len(places), parts=parts)
        return made.model_copy(update={"share": share, "occurrences": places, **more})

    hotspots = (
        hotspot("matmul", 0.6, (1, 1), (3, 3), name=name, flops=50_000),
        hotspot("softmax", 0.1, (2, 2)),
        hotspot("block", 0.4, (1, 2), parts=("matmul", "softmax")),
    )
    return made_up.profile(*hotspots).model_copy(update={"graphs": (graph,), **changes})


class Writer:
    def __init__(self, path, *, profiled=True, name="matmul", **settings):
        path.mkdir()
        self.path, self.folder = path, SessionFolder(path)
        self.log = Log(self.folder.log_path, create=True)
        self.log.append(events.Started(settings=Settings(model_path=path / "model.py", **settings)))
        self.session = Session(self.folder, self.log)
        self.record = self.session.record
        self.record(
            events.Budgeted(limits=events.Budget(minutes=5, dollars=5 if "llm" in settings else None))
        )
        if profiled:
            self.record(events.Profiled(profile=profile(name), patched_model=""))

    def candidate(self, text, evaluation, *, parent=None, hotspot="matmul", advice=None):
        """With `advice`, an LLM wrote it."""
        number = self.session.ledger.requests + 1
        pair = "llm" if advice else "builtin"
        self.record(events.Proposed(number=number, hotspot=hotspot, pair=pair, parent=parent))
        if advice:
            given = Advice(kind="optimise", finding=f"Slow: {advice}", remedy=advice, lines=((4, 4),))
            self.record(events.Advised(number=number, advice=given))
            prompt = Prompt(role="coder", system=f"You write kernels. {advice}", user=f"Do this: {advice}")
            reply = Reply(text=text, dollars=0.25, input_tokens=1200, output_tokens=30)
            name = self.log.put(prompt.model_dump_json())
            self.record(events.Replied(number=number, role="coder", prompt=name, reply=reply))
        self.record(events.Generated(number=number, source=self.log.put(text)))
        self.record(events.Evaluated(number=number, evaluation=evaluation, seconds=30))
        return number

    def finish(self, verdict=None, *numbers):
        if verdict:
            chosen = [self.session.ledger.candidates[number] for number in numbers]
            sources = {each.request.hotspot: self.log.get(each.draft.source) for each in chosen}
            files = self.session.store_files(kernel_files(self.session.profile, Selection(sources)))
            self.record(events.Assembled(elites=frozenset(numbers), kernel_files=files))
            self.record(events.Raced(verdict=verdict, files=files))
        self.record(events.Finished(reason="no hotspot has more to try"))
        return self
