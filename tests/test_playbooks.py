"""The playbooks' format and retrieval, and their C++ snippets. Other back ends have files of their own."""

import re
from typing import get_args

import pytest
import torch
from torch.nn import functional

from autokernel import playbooks
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend
from autokernel.harness.compare import compare
from autokernel.playbooks.entry import Tier
from autokernel.playbooks.operators import operators_in
from autokernel.runtime import Buffer, Kernel, Program, ProgramModule
from autokernel.runtime.build import FLAGS, build

CPP = {entry.id.removeprefix("cpp/"): entry for entry in playbooks.entries("cpp")}
MATMUL = "return aten.addmm.default(self.w0, x, t)"


def scan(u, dt, b, c, a):
    state, results = 0, []
    for t in range(u.shape[1]):
        state = torch.exp(dt[:, t, :, None] * a) * state + (dt[:, t] * u[:, t])[..., None] * b[:, t, None]
        results.append((state * c[:, t, None]).sum(-1))
    return torch.stack(results, 1)


# What each whole candidate computes, from its inputs and then its weights.
REFERENCES = {
    "contract": lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
    "strassen": lambda x, bias, w: functional.linear(x, w, bias),
    "queries-along-lanes": lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
    "winograd": lambda x, w: functional.conv2d(x, w, padding=1),
    "scan-in-registers": scan,
    "reduce-the-product": lambda small, large: (large @ small.T).amax(1).sum(1),
}
CANDIDATES = {name: source for name, entry in CPP.items() for source in entry.snippets("python")}
CANDIDATES["contract"] = re.findall(r"```python\n(.*?)```", playbooks.contract("cpp"), re.DOTALL)[0]


def mismatch(candidate, reference, tensors):
    program, model = candidate.program, candidate()
    model.load_state_dict(dict(zip(program.weights, tensors[len(program.inputs) :], strict=True)))
    exact = reference(*(tensor.double() for tensor in tensors))
    return compare(model(*tensors[: len(program.inputs)]), reference(*tensors), exact)


def mapping(source, expression, size):
    """A candidate that applies a function of one `Vec`, called x."""
    source += f"""
        AK_STEP(apply) {{
          if (step.thread == 0) ak::for_vectors(0, {size}, [&](ak::Index i, int lanes) {{
            const ak::Vec x = ak::load(step.buffer<float>(0) + i, lanes);
            ak::store(step.buffer<float>(1) + i, {expression}, lanes);
          }});
        }}"""
    buffers = dict.fromkeys("xy", Buffer((size,)))
    program = Program(["x"], ["y"], [Kernel("apply", ["x"], ["y"])], buffers=buffers, source=source)
    return type("ModelNew", (ProgramModule,), {"program": program})()


@pytest.mark.parametrize("name", CANDIDATES)
def test_whole_candidates_compute_what_they_say(name):
    names = {}
    exec(CANDIDATES[name], names)
    program, random = names["ModelNew"].program, torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(program.buffers[each].shape, generator=random)
        for each in (*program.inputs, *program.weights)
    ]
    if name == "scan-in-registers":
        tensors[1], tensors[4] = tensors[1].abs() / 10, -tensors[4].abs()
    assert mismatch(names["ModelNew"], REFERENCES[name], tensors) is None


@pytest.mark.parametrize("name", [name for name, entry in CPP.items() if entry.snippets("cpp")])
def test_cpp_snippets_compile(name):
    assert all(build(snippet).exists() for snippet in CPP[name].snippets("cpp"))


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        ("silu", functional.silu),
        ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
        ("softplus", functional.softplus),
    ],
)
def test_cheap_functions_are_exact_enough(function, reference):
    x = torch.linspace(-120, 120, 4001)
    actual = mapping(CPP["cheap-functions"].snippets("cpp")[0], f"{function}(x)", len(x))(x)
    torch.testing.assert_close(actual, reference(x.double()).float(), rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize("lanes", ["", "#define AK_LANES 4\n"])
def test_pow2_keeps_infinities_and_nan(lanes):
    special = torch.tensor([-torch.inf, torch.inf, torch.nan, -1e30, 1e30, 128.0, 0.0])
    x = torch.cat([torch.linspace(-160, 127.9, 5000), special])
    actual = mapping(lanes + '#include "ak/math.h"\n', "ak::pow2(x)", len(x))(x)
    torch.testing.assert_close(actual, x.double().exp2().float(), rtol=3e-7, atol=3e-38, equal_nan=True)


@pytest.mark.parametrize("backend", get_args(Backend))
def test_every_back_end_has_six_tiers(backend):
    assert {entry.tier for entry in playbooks.entries(backend)} == set(get_args(Tier))


def test_contract_names_every_header_and_compiler_flag():
    told = [flag for flag in FLAGS if flag not in ("-fvisibility-inlines-hidden", "-fPIC", "-shared")]
    assert [
        name for name in (*playbooks.headers("cpp"), *told) if name not in playbooks.contract("cpp")
    ] == []


def retrieved(folders=(), hardware="EPYC AVX2", problem=MATMUL, **more):
    return [
        entry.id for entry in playbooks.retrieve("cpp", folders, hardware=hardware, problem=problem, **more)
    ]


def test_retrieval_goes_by_hardware_operator_bottleneck_and_intention():
    assert {"cpp/avx2", "cpp/strassen"} <= set(retrieved())
    assert not {"cpp/avx512", "cpp/winograd"} & set(retrieved())
    assert "cpp/avx512" in retrieved(hardware="Xeon AVX512")
    assert retrieved(bottlenecks=["roofline"])[0] == "cpp/strassen"
    assert retrieved(bottlenecks=["bandwidth"])[0] == "cpp/packed-stream"
    assert retrieved(bottlenecks=["roofline"], intention=CPP["fewer-steps"].move)[0] == "cpp/fewer-steps"


@pytest.mark.parametrize(
    ("source", "kinds"),
    [
        ("(q @ k.mT).softmax(-1) @ v", {"matmul", "softmax", "attention"}),
        ("torch.einsum('qd,td->qt', q, d).max(1)", {"matmul", "reduction", "similarity"}),
        ("    for t in range(length):\n        h = a * h + x[t]", {"scan"}),
        ("aten.select.int(x, 1, 0)\n" * 20, {"scan"}),
        ("@torch.no_grad()\ndef f(x): return x + 1", set()),
    ],
)
def test_operators_are_recognised(source, kinds):
    assert operators_in(source) == kinds


def test_own_entries_come_first_and_keep_their_conditions(tmp_path):
    folder = tmp_path / "mes idées"
    (folder / "triton").mkdir(parents=True)
    text = "\ufeff## a\n- move: Do A.\n\n```\n## no heading\n```\n## b\n- move: Do B.\n- hardware: Xeon\n"
    (folder / "ours.md").write_bytes(text.replace("\n", "\r\n").encode())
    (folder / "plain.md").write_text("Our rows are short.")
    (folder / "triton" / "gpu.md").write_text("## c\n- move: Do C.\n")
    own = [name for name in retrieved([folder]) if not name.startswith("cpp/")]
    assert own == retrieved([folder])[:2] == ["mes idées/ours/a", "mes idées/plain"]
    assert playbooks.entries("cpp", [folder])[0].text == "```\n## no heading\n```"


@pytest.mark.parametrize(
    ("old", "new"), [("- ", "* "), ("- ", "-   "), (" ", "\xa0"), ("\n", "\n\n"), ("\n", "\r")]
)
def test_an_entry_keeps_its_conditions_however_an_editor_saves_it(tmp_path, old, new):
    text = "## a\n- move: Unroll.\n- hardware: Xeon, EPYC\n\n- note: text\n"
    (tmp_path / "NOTES.MD").write_bytes(text.replace(old, new).encode())
    (tmp_path / ".history").mkdir()
    (tmp_path / ".history/notes.md").write_text("An editor's old copy.")
    (entry,) = (entry for entry in playbooks.entries("cpp", [tmp_path]) if entry.own)
    assert (entry.move, entry.hardware) == ("Unroll.", ("xeon", "epyc")) and "note:" in entry.text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "holds no .md file"),
        (b"\xff\xfe", "not UTF-8"),
        (b"- move: Do A.\n", "no entry"),
        (b"## a\n- move: Do A.\n## b\ntext\n", "line 3: put a line"),
        (b"## a\n- move: Do A.\n- hardwear: x\n", "`hardwear` is not a field"),
        (b"## a\n- move: Do A.\n- concern: speed\n", "mend its concern"),
        (b"## a\n- move: Do A.\n## a\n- move: Do B.\n", "Two playbook entries"),
        (b"x" * 20_000, "at most 12000 characters"),
    ],
    ids=range(8),
)
def test_bad_playbook_is_explained(tmp_path, content, words):
    if content:
        (tmp_path / "notes.md").write_bytes(content)
    with pytest.raises(SetupError, match=words):
        playbooks.entries("cpp", [tmp_path])
