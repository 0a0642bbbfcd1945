import numpy as np
import pytest
import torch
from briefs import make_brief, rejected
from generator_cases import write_problem
from test_generator import assert_computes_the_problem, load_candidate, with_lanes

from autokernel.agents.builtin import BuiltinCoder
from autokernel.codegen.cpp.convolutions.transforms import MOST_POINTS, phase_points, transform
from autokernel.codegen.generator import Generator

LAST = ".contiguous(memory_format=torch.channels_last)"
# The layer, its input, the method, and the lanes of a vector.
CASES = {
    "partial_tiles": ("Conv2d(19, 37, 3, 1, 1)", f"randn(2, 19, 9, 14){LAST}", "4x4", 16),
    "strided_phases": ("Conv2d(16, 16, 3, 2, (0, 1))", f"randn(1, 16, 21, 18){LAST}", "2x2", 8),
    "channels_first_line": ("Conv1d(20, 10, 3, 1, 2)", "randn(2, 20, 601)", "1x4", 4),
    "few_channels": ("Conv2d(3, 21, 7, 2, 3)", "randn(2, 3, 19, 22)", "direct", 8),
    "padding_in_place": ("Conv2d(600, 12, 3, 1, 2, 2, 2)", f"randn(1, 600, 5, 7){LAST}", "direct", 16),
    "depthwise": ("Conv2d(22, 22, 3, (1, 2), 1, groups=22)", f"randn(2, 22, 5, 21){LAST}", "direct", 4),
    "planes": ("Conv2d(6, 22, (3, 4), (2, 1), (3, 2), (1, 2), 2)", "randn(2, 6, 41, 21)", "planar", 8),
    "pieces_of_a_plane": ("Conv1d(3, 5, 3, 1, 20)", "randn(2, 3, 1101)", "planar", 16),
    "depthwise_planes": ("Conv2d(5, 5, (3, 1), groups=5)", "randn(2, 5, 9, 7)", "planar", 4),
}


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def convolution(folder, layer, image):
    return write_problem(folder, "return self.c(x).relu()", image, f"self.c = nn.{layer}")


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("window", [1, 2, 3, 5, 7])
def test_transforms_convolve(window, stride):
    draw = np.random.default_rng(0)
    for results in range(1, MOST_POINTS - phase_points(0, window, stride) + 1):
        matrices = transform(results, window, stride) if results > 1 or window == 1 else None
        if matrices:
            pixels, taps = draw.normal(size=matrices.span), draw.normal(size=window)
            products = (matrices.inputs @ pixels) * (matrices.weights @ taps)
            np.testing.assert_allclose(matrices.outputs @ products, np.correlate(pixels, taps)[::stride])


@pytest.mark.parametrize("name", CASES)
def test_methods_are_right_on_several_threads(name, tmp_path, three_threads):
    layer, image, method, lanes = CASES[name]
    path = convolution(tmp_path, layer, image)
    source = Generator(path, "cpp").source({"conv0.method": method, "conv0.block_kb": "1"})
    assert ("winograd<" in source, "planar<" in source) == ("x" in method, method == "planar")
    assert_computes_the_problem(path, with_lanes(source, lanes))


@pytest.mark.parametrize(
    ("layer", "image", "method", "margins"),
    [
        ("Conv2d(16, 16, 3, 2)", f"randn(1, 16, 20, 18){LAST}", "2x2", "(0, 1, 0, 1)"),
        ("Conv2d(9, 20, 3, 1, (1, 0))", f"randn(2, 9, 5, 7){LAST}", "direct", "(0, 3, 2, 0)"),
        ("Conv2d(3, 21, 3, 2)", "randn(2, 3, 8, 140)", "direct", "(1, 2, 0, 1)"),
        ("Conv2d(22, 22, 3, 2, groups=22)", f"randn(2, 22, 6, 20){LAST}", "direct", "(0, 1, 0, 1)"),
        ("Conv1d(3, 5, 4)", "randn(2, 3, 70)", "planar", "(3, 0)"),
    ],
)
def test_zeros_around_an_image_are_never_stored(layer, image, method, margins, tmp_path):
    path = write_problem(tmp_path, f"return self.c(F.pad(x, {margins}))", image, f"self.c = nn.{layer}")
    source = Generator(path, "cpp").source({"conv0.method": method})
    assert "AK_STEP(map" not in source
    assert_computes_the_problem(path, source)


@pytest.mark.parametrize("padding", ["(1, 1), value=2.0", "(2, -1)", "(0, 0, 0, 0, 1, -1)", "[0] * 7 + [1]"])
def test_other_padding_is_not_taken_for_a_convolutions_own(padding, tmp_path):
    init = "self.c = nn.Conv2d(8, 8, 3)"
    path = write_problem(tmp_path, f"return self.c(F.pad(x, {padding}))", f"randn(2, 8, 6, 7){LAST}", init)
    assert_computes_the_problem(path, Generator(path, "cpp").source({}))


def test_padding_batch_norm_and_residual_take_no_step_of_their_own(tmp_path):
    init = "self.c = nn.Conv2d(32, 32, 3, 1, 1); self.n = nn.BatchNorm2d(32).eval()"
    path = write_problem(
        tmp_path, "return (self.n(self.c(x)) + x).relu()", f"randn(1, 32, 16, 16){LAST}", init
    )
    source = Generator(path, "cpp").source({})
    assert "winograd<" in source
    assert len(load_candidate(tmp_path, source).program.steps) == 1
    assert_computes_the_problem(path, source)


@pytest.mark.parametrize(
    ("side", "channels", "method"), [(56, 64, "4x4"), (2, 512, "direct"), (32, 3, "planar")]
)
def test_the_default_counts_the_traffic_of_weights_and_layouts(side, channels, method, tmp_path):
    path = convolution(tmp_path, f"Conv2d({channels}, 64, 3, 1, 1)", f"randn(1, {channels}, {side}, {side})")
    assert next(k.values[0] for k in Generator(path, "cpp").knobs if k.kind == "method") == method


def test_a_rejected_default_is_followed_by_the_direct_method(tmp_path):
    coder, brief = BuiltinCoder(), make_brief(tmp_path)
    convolution(tmp_path, "Conv2d(64, 64, 3, 1, 1)", "randn(1, 64, 28, 28)")
    first = coder.write(brief)
    attempt = rejected(first.source).model_copy(update={"choices": first.choices})
    second = coder.write(brief.model_copy(update={"tried": (attempt,)}))
    assert first.choices != second.choices == first.choices | {"conv0.method": "direct"}
