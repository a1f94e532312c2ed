"""Running DeepSpeed in other processes, on its own ops or on ours."""

import contextlib
import importlib.metadata
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from support import missing

HERE = Path(__file__).resolve().parent
OLD_RELEASE = "0.15.4"  # The last before file_offset.
COMPILE_TIMEOUT = 900


def distribution():
    try:
        return importlib.metadata.distribution("deepspeed")
    except importlib.metadata.PackageNotFoundError:
        return missing("deepspeed")


def scripts(folder):
    """DeepSpeed's commands, copied so that they start this interpreter, also from one another."""
    folder = folder / "bin"
    folder.mkdir()
    for file in distribution().files:
        if file.parent.name == "bin" and file.name in ("deepspeed", "ds_io", "ds_nvme_tune"):
            body = file.read_text().partition("\n")[2]
            (folder / file.name).write_text(f"#!{sys.executable}\n{body}")
            (folder / file.name).chmod(0o755)
    return folder


def no_compiler(folder):
    """Variables under which loading any of DeepSpeed's own ops fails."""
    return {"TORCH_EXTENSIONS_DIR": str(folder / "extensions"), "CC": "false", "CXX": "false"}


def switched_on(folder):
    return no_compiler(folder) | {"TENSORFERRY_DEEPSPEED": "1"}


def run(command, folder, variables, timeout=300):
    """Run a command that must succeed, and return its output."""
    beside_deepspeed = Path(distribution().locate_file("../../../bin")).resolve()  # For ninja.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TENSORFERRY_")} | {
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "MAX_JOBS": str(len(os.sched_getaffinity(0))),
        "PATH": f"{os.environ['PATH']}{os.pathsep}{beside_deepspeed}",
    }
    with subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as child:
        try:
            output = child.communicate(timeout=timeout)[0]
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With the ranks that it started.
            raise
    assert child.returncode == 0, output[-5000:]
    return output


def run_code(code, folder, variables):
    return run([sys.executable, "-c", inspect.cleandoc(code)], folder, variables)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_jobs(names, folder, variables, *, ranks=1, timeout=300):
    """What each rank saw in deepspeed_jobs.py. Several ranks go through DeepSpeed's launcher."""
    job = [HERE / "deepspeed_jobs.py", folder, *names]
    if ranks == 1:
        place = dict.fromkeys(["RANK", "LOCAL_RANK", "CROSS_RANK"], "0")
        place |= dict.fromkeys(["WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE"], "1")
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        run([sys.executable, *job], folder, variables | place, timeout)
    else:
        launcher = [scripts(folder) / "deepspeed", "--hostfile", folder / "no-other-hosts"]
        launcher += ["--master_addr", "127.0.0.1", "--master_port", free_port()]
        run([*launcher, *job], folder, variables | {"LOCAL_SIZE": str(ranks)}, timeout)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]


def old_release():
    """The folder that holds OLD_RELEASE, which is installed there on first use."""
    folder = HERE.parents[2] / "build" / "old-deepspeed"
    if not (folder / f"deepspeed-{OLD_RELEASE}.dist-info").exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        install += ["--upgrade", "--target", folder, f"deepspeed=={OLD_RELEASE}"]
        # With this variable, its setup.py needs torch.
        environment = {k: v for k, v in os.environ.items() if k != "DS_ACCELERATOR"}
        if subprocess.run(install, env=environment, timeout=300).returncode != 0:
            missing(f"deepspeed {OLD_RELEASE}")
    return folder
