"""Lines for a model file, for tests that go through a real final race and do not look at its baselines."""

_LINES = """

import functools
import sys

if judge := sys.modules.get("autokernel.harness.patched_model"):
    judge._RACE_S = 1

    @functools.wraps(torch.compile)
    def compile_quickly(*arguments, **settings):
        if {skips_inductor}:
            settings |= dict(backend="eager", options=None)
        return compile_quickly.__wrapped__(*arguments, **settings)

    torch.compile = compile_quickly
"""
# Baselines are only traced. test_patch_verify.py races the real ones.
WITHOUT_INDUCTOR = _LINES.format(skips_inductor='"backend" not in settings')
WITHOUT_AUTOTUNING = _LINES.format(skips_inductor='settings.get("options")')
