"""Every example in the README and the manual runs, and every link between pages leads somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import cli_support
import deepspeed_support
import fake_gpu
import pytest
from support import require, run_python

import tensorferry as ferry

ROOT = Path(__file__).resolve().parents[3]
DOCS = ROOT / "docs"
PAGES = {"README": ROOT / "README.md"} | {
    str(page.relative_to(DOCS).with_suffix("")): page for page in sorted(DOCS.rglob("*.md"))
}
LANGUAGES = {"python", "c", "sh", "ini", "json", "console", "text"}

WITH_A_GPU = "import fake_gpu; gpu = fake_gpu.FakeGpu(); import fake_torch; fake_torch.install(gpu)"
# These need the whole checkout and minutes, so scripts/test-packages runs their like.
INSTALLING = ("pip install .", "cmake -S .", "cc examples/roundtrip.c")


def blocks(page, language=r"\w*"):
    return re.findall(rf"^```({language})\n(.*?)^```$", PAGES[page].read_text(), re.M | re.S)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)])


def examples(page, language, folder):
    """With a folder of the test's own for each drive."""
    for drive in ("nvme", "nvme0", "nvme1"):
        (folder / drive).mkdir(exist_ok=True)
    return [text.replace("/mnt/", f"{folder}/") for _, text in blocks(page, language)]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def test_no_block_is_of_a_kind_that_nothing_checks():
    assert {language for page in PAGES for language, _ in blocks(page)} <= LANGUAGES


@pages_with("python")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
def test_python(page, tmp_path):
    """A page's blocks are one program, which must need nothing that the page does not show."""
    require("torch")
    code = "\n".join(examples(page, "python", tmp_path))
    for module in re.findall(r"^(?:from|import) (\w+)", code, re.M):
        require(module)
    if page.endswith(("/gpu", "/deepspeed", "/switch")):  # These change the whole process.
        prelude = WITH_A_GPU if page.endswith("/gpu") else ""
        child = run_python(f"{prelude}\n{code}", FAKE_GPU_LIBRARIES=str(fake_gpu.libraries()))
        assert child.returncode == 0, child.stderr
    else:
        exec(compile(code, page, "exec"), {})
        require("tensorferry.torch._background.queue").wait_for(tmp_path)


@pages_with("c")
def test_c(page, tmp_path):
    library = ROOT / "build/extras/src"
    for code in examples(page, "c", tmp_path):
        Path("example.c").write_text(
            "#include <stdio.h>\n#include <tensorferry.h>\n"
            f'int main(void) {{ const char *data = "abc"; size_t size = 3; {code} return rc; }}'
        )
        flags = [f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-ltensorferry"]
        subprocess.run(["cc", "-Wall", "-Werror", "example.c", *flags], check=True)
        subprocess.run(["./a.out"], check=True)


def run_command(words, folder):
    if words[0] == "make":
        subprocess.run([*words, "--dry-run", "-C", ROOT], check=True, stdout=subprocess.DEVNULL)
    elif words[0] == "tensorferry":
        # Later flags win, and these keep the run short.
        shorter = {"bench": ["--size=1M", "--processes=1"], "tune": ["--size=1M", "--time=1"]}
        on_gpu = {"LD_LIBRARY_PATH": str(fake_gpu.libraries())} if "--g" in " ".join(words) else {}
        done = cli_support.run(*words[1:], *shorter.get(words[1], []), env=os.environ | on_gpu)
        assert done.returncode == 0, done.stderr
    elif words[:2] == ["TENSORFERRY=1", "python"]:
        Path(words[2]).write_text(
            "import numpy, safetensors.numpy\n"
            "safetensors.numpy.save_file({'a': numpy.ones(1)}, 'a.safetensors')\n"
        )
        subprocess.run(["env", words[0], sys.executable, *words[2:]], check=True)
        assert ferry.verify("a.safetensors").checksummed == 1
    else:
        variable, program, script = words
        Path(script).write_text(
            "from deepspeed.ops.op_builder import AsyncIOBuilder\n"
            "assert 'tensorferry' in AsyncIOBuilder().load().__name__\n"
        )
        launcher = [deepspeed_support.scripts(folder) / program, "--hostfile=no-other-hosts"]
        launcher += ["--master_addr=127.0.0.1", f"--master_port={deepspeed_support.free_port()}"]
        variables = dict([variable.split("=")]) | {"LOCAL_SIZE": "1"}
        deepspeed_support.run([*launcher, script], folder, variables, 100)


@pages_with("sh")
def test_commands(page, tmp_path):
    for line in "".join(examples(page, "sh", tmp_path)).splitlines():
        if not line.startswith(INSTALLING):
            run_command(shlex.split(line, comments=True), tmp_path)


def test_the_settings_file_and_its_error(tmp_path):
    [settings], [error] = (
        examples("reference/settings", kind, tmp_path) for kind in ("ini", "text")
    )
    code = "from tensorferry._native import default_engine; print(default_engine().queue_depth)"
    Path("settings.conf").write_text(settings)
    assert run_python(code, TENSORFERRY_SETTINGS="settings.conf").stdout == "128\n"
    Path("settings.conf").write_text("\n\nthreads = lots")
    assert error.split("/")[-1] in run_python(code, TENSORFERRY_SETTINGS="settings.conf").stderr


def test_the_output_of_verify_and_the_checksum_key(tmp_path):
    np, ours = require("numpy"), require("tensorferry.numpy")
    [session], [header] = blocks("reference/cli", "console"), blocks("reference/formats", "json")
    command, *printed = session[1].splitlines()
    _, _, _, sound, foreign, damaged = command.split()
    Path(foreign).mkdir()
    require("safetensors.numpy").save_file({"a": np.ones(1)}, f"{foreign}model.safetensors")
    for path in (sound, damaged):
        ours.save_file({"a": np.ones(1), "b": np.ones(1)}, path, {"x": "y"})
    with ferry.File(damaged, "r+") as file:
        file.write(b"!", file.size - 1)
    done = cli_support.run(*command.split()[2:], stderr=subprocess.STDOUT)

    def shape(text):
        return re.sub(r"\d[\d,]* (file|item|byte)s?|\b[0-9a-f]{8,}\b", "#", text)

    assert shape(done.stdout).splitlines() == [shape(line) for line in printed]
    kept = (ROOT / "tests/python/data/version_1.safetensors").read_bytes()[8:200].decode()
    assert shape(kept).startswith(shape(header[1]).partition('"x"')[0])


def test_the_output_of_inspect_and_convert(tmp_path):
    require("torch")
    exec("\n".join(examples("guides/converting", "python", tmp_path)), {})
    [session] = examples("guides/converting", "console", tmp_path)
    for step in session.split("$ tensorferry ")[1:]:
        command, printed = step.split("\n", 1)
        assert cli_support.run(*command.split(), stderr=subprocess.STDOUT).stdout == printed


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, heading in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()
    ):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if heading else []
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not heading or heading in anchors, f"{target}#{heading}"


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w/-]+)\.md", PAGES["README"].read_text()))
    assert linked == PAGES.keys() - {"README"}


def sources():
    folders = ("benchmarks", "cli", "examples", "include", "python", "scripts", "src", "tests")
    files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
    return [file for file in files if file.suffix in ("", ".c", ".h", ".py") and file.is_file()]


def test_the_source_files_that_pages_name_exist():
    files = [f"/{file.relative_to(ROOT)}" for file in sources()]
    for page in PAGES.values():
        text = page.read_text()
        for name in re.findall(r"`((?:cli|python|scripts|src|tests)/[\w/.-]+)`", text):
            assert (ROOT / name).exists(), f"{page.name}: {name}"
        for name in re.findall(r"`([\w/]+\.(?:c|h|py))`", text):
            assert any(file.endswith(f"/{name}") for file in files), f"{page.name}: {name}"


def test_the_pages_that_code_names_exist():
    texts = (file.read_text(errors="replace") for file in sources())
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.\w+", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
