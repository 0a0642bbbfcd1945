from autokernel.runtime import Buffer, Kernel, Program, ProgramModule

SOURCE = """
#include "ak/step.h"
AK_STEP(copy) {
  if (step.thread == 0)
    for (int i = 0; i < step.sizes[0]; ++i) step.buffer<float>(1)[i] = step.buffer<float>(0)[i];
}
AK_STEP(scale) {
  const float* __restrict x = step.buffer<float>(0);
  const float* __restrict gain = step.buffer<float>(1);
  float* __restrict out = step.buffer<float>(2);
  for (int row = step.thread; row < 8; row += step.threads)
    for (int i = 0; i < 24; ++i) out[row * 24 + i] = (x[row * 24 + i] > 0 ? x[row * 24 + i] : 0) * gain[i];
}
"""


class ModelNew(ProgramModule):
    program = Program(
        inputs=["x"],
        weights=["gain"],
        outputs=["out"],
        prepare=[Kernel("copy", ["gain"], ["packed"], [24])],
        steps=[Kernel("copy", ["x"], ["y"], [8 * 24]), Kernel("scale", ["y", "packed"], ["out"])],
        buffers={
            **dict.fromkeys(["x", "y", "out"], Buffer((8, 24))),
            **dict.fromkeys(["gain", "packed"], Buffer((24,))),
        },
        source=SOURCE,
    )
