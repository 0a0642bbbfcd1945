import json
import shutil

import pytest
from typer.testing import CliRunner

from autokernel.cli.main import app
from autokernel.core.errors import SetupError
from autokernel.sandbox import level


def doctor(*flags, code):
    result = CliRunner().invoke(app, ["doctor", *flags], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def test_a_machine_that_can_run_passes_and_shows_no_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-never-shown")
    text = doctor("--json", code=0)
    report = json.loads(text)
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"] and report["containment"] == level.containment().level
    assert {"C++ compiler", "GPU", "nvcc", "ncu", "containment", "LLM keys"} <= checks.keys()
    assert all((check["state"] == "ok") == (check["fix"] is None) for check in checks.values())
    assert "OPENAI_API_KEY" in checks["LLM keys"]["detail"] and "never-shown" not in text


def test_a_compiler_that_does_not_compile_is_named_with_its_fix(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv(level.VARIABLE, "process")
    text = doctor(code=2)
    assert "broken   C++ compiler" in text and "set CXX" in text
    assert "can reach the network" in text and f"Unset {level.VARIABLE}" in text


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "not installed"), ("echo 'bwrap: No permissions' >&2; exit 1", "No permissions")],
)
def test_without_bubblewrap_the_level_drops_and_says_why(tmp_path, monkeypatch, script, cause):
    if script:
        (tmp_path / "bwrap").write_text(f"#!{shutil.which('sh')}\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(level.VARIABLE, raising=False)
    monkeypatch.setattr(level, "_obstacle", level._obstacle.__wrapped__)
    assert level.containment().level == "process" and cause in level.containment().warning
    monkeypatch.setenv(level.VARIABLE, "bubblewrap")
    with pytest.raises(SetupError, match=cause):
        level.containment()
