import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from patch_fixtures import MODEL, whole_folder, write_model

from autokernel.core.errors import SetupError
from autokernel.patch.diff import make_patch
from autokernel.patch.folder import folder_name, write_folder

FILES = {"__init__.py": "x = 'é'\n", "kernels/empty.py": "", "kernels/bare.py": "no_newline = 1"}
MAIN = """

if __name__ == "__main__":
    model = Model()
    with torch.no_grad():
        model(*get_inputs())
"""


def git_apply(root, patch, *flags):
    subprocess.run(["git", "apply", *flags, "-"], input=patch, cwd=root, check=True, capture_output=True)


def contents(root):
    return {p: p.read_bytes() for p in root.rglob("*") if p.is_file() and ".git" not in p.parts}


@pytest.mark.parametrize(
    "source",
    [
        MODEL.encode(),
        b"\xef\xbb\xbf" + MODEL.replace("\n", "\r\n").encode(),
        b"# coding: latin-1\n# mod\xe8le \x0c \x85\n" + MODEL.encode(),
        MODEL.rstrip().encode(),
        b"def Model():\r\n    pass",
        b"from sibling import Net as Model; x = (\n1)\nprint(x)\n",
    ],
)
@pytest.mark.parametrize("in_repository", [False, True])
def test_a_patch_applies_and_reverts(tmp_path, source, in_repository):
    path = write_model(tmp_path / "dossier é", source, "mon modèle.py")
    root = tmp_path if in_repository else path.parent
    if in_repository:
        subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    before = contents(tmp_path)
    patch = make_patch(path, FILES)
    git_apply(root, patch)
    assert {n: (path.parent / "mon_modele_kernels" / n).read_text("utf-8") for n in FILES} == FILES
    edited = path.read_bytes()
    compile(edited, "edited", "exec")
    assert b"mon_modele_kernels" in edited
    assert edited.count(b"\r\n") in (0, edited.count(b"\n"))
    git_apply(root, patch, "-R")
    assert contents(tmp_path) == before


def test_folder_names_can_be_imported_and_differ():
    names = {folder_name(Path(f"{stem}.py")) for stem in ("model", "1-net", "模型", "网络", "a.b c", "_")}
    assert len(names) == 6 and all(name.isidentifier() and name.isascii() for name in names)


def test_nothing_is_overwritten(tmp_path):
    path = write_model(tmp_path)
    patch = make_patch(path, FILES)
    write_folder(FILES, tmp_path / "model_kernels")
    with pytest.raises(SetupError, match="already exists"):
        make_patch(path, FILES)
    with pytest.raises(SetupError, match="already exists"):
        write_folder(FILES, tmp_path / "model_kernels")
    git_apply(tmp_path, patch, "--include=model.py")
    with pytest.raises(SetupError, match="already exists"):  # it is no patch's folder
        make_patch(path, FILES)


def test_a_new_patch_replaces_the_old_one(tmp_path):
    path = write_model(tmp_path, MODEL.replace("\n", "\r\n"), "mon modèle.py")
    folder, new = (
        tmp_path / "mon_modele_kernels",
        {"load.py": "", "__init__.py": "x = 2", "graph_b.py": "b\n"},
    )
    git_apply(tmp_path, make_patch(path, FILES | {"load.py": "", "graph_a.py": "a\n"}))
    (folder / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    git_apply(tmp_path, patch := make_patch(path, new))
    expected = {folder / name: text.encode() for name, text in (new | {"notes.txt": "mine"}).items()}
    assert contents(tmp_path) == expected | {path: before[path]}
    with pytest.raises(SetupError, match="exactly this patch"):
        make_patch(path, new)
    git_apply(tmp_path, patch, "-R")
    assert contents(tmp_path) == before

    renamed = path.rename(tmp_path / "net.py")
    git_apply(tmp_path, make_patch(renamed, new))
    assert renamed.read_bytes() == before[path].replace(b"mon_modele_kernels", b"net_kernels")


def test_a_patched_file_is_fast_however_it_is_loaded(tmp_path):
    sources = {
        "by_path": MODEL,
        "by_runpy": MODEL,
        "script": MODEL + MAIN,
        "imported": MODEL,
        "package": MODEL,
        "factory": MODEL.replace("class Model", "class Net") + "def Model():\n    return Net()\n",
        "sibling": "from borrowed_net import Model, get_inputs\n",
    }
    write_model(tmp_path / "sibling", MODEL, "borrowed_net.py")
    write_model(tmp_path / "package", "", "__init__.py")
    for name, source in sources.items():
        path = write_model(tmp_path / name, source)
        git_apply(path.parent, make_patch(path, whole_folder(path)))
    user = importlib.util.find_spec("patch_user").origin
    run = subprocess.run([sys.executable, "-P", user, tmp_path], cwd="/", capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert sorted(run.stdout.split()) == sorted(sources)
