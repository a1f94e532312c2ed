"""`tensorferry doctor`."""

import errno
import json
import os
import resource

import fake_gpu
import pytest
from cli_support import assert_refused, preloading, run, with_tmpfs
from support import deny_io_uring


def doctor(directory, *, fails_with=None, **options):
    result = run("doctor", directory, "--json", **options)
    report = json.loads(result.stdout)
    if fails_with:
        [line] = result.stderr.splitlines()
        assert fails_with in line
    else:
        assert result.stderr == ""
    assert (result.returncode, report["works"]) == ((1, False) if fails_with else (0, True))
    for check in report["checks"].values():
        assert check["summary"]
        assert bool(check["remedy"]) == (check["status"] != "ok")
    return report["checks"]


def test_a_sound_directory_is_left_as_it_was(tmp_path):
    (tmp_path / "file").write_text("keep")
    checks = doctor(tmp_path)
    assert list(checks)[-1] == "round_trip"
    assert checks["round_trip"]["zero_copy_bytes"] >= 8 << 20
    assert checks["round_trip"]["staged_bytes"] >= 8 << 20
    assert checks["direct_io"]["available"]
    assert tmp_path.is_relative_to(checks["file_system"]["mount_point"])
    space = os.statvfs(tmp_path)
    assert checks["free_space"]["total_bytes"] == space.f_blocks * space.f_frsize
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    assert checks["locked_memory"]["limit_bytes"] == (None if limit < 0 else limit)
    assert "works here" in run("doctor", tmp_path).stdout
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "keep")]


@pytest.mark.parametrize("backend", ["uring"], indirect=True)
@pytest.mark.parametrize("denial", [errno.EPERM, errno.ENOSYS])
def test_denied_io_uring_is_explained(tmp_path, backend, denial):
    checks = doctor(tmp_path, preexec_fn=lambda: deny_io_uring(denial))
    uring = checks["backend_uring"]
    assert (uring["status"], uring["available"]) == ("warning", False)
    assert os.strerror(denial) in uring["summary"]
    assert "seccomp" in uring["remedy"]
    assert (checks["settings"]["backend"], checks["round_trip"]["status"]) == ("aio", "ok")


def test_bad_directories(tmp_path):
    doctor(tmp_path / "absent", fails_with="No such file")
    doctor(__file__, fails_with="Not a directory")
    doctor(tmp_path, fails_with="Read-only", under=with_tmpfs(tmp_path, "ro"))
    doctor(tmp_path, fails_with="not enough space", under=with_tmpfs(tmp_path, "size=1M"))
    assert_refused(run("doctor"), 2, "needs one directory")


def test_a_directory_in_memory_works_with_warnings(tmp_path):
    directory = tmp_path / 'a "b"\\ \n<c>'
    directory.mkdir()
    checks = doctor(directory, under=with_tmpfs(directory, "size=64M"))
    assert checks["file_system"]["mount_point"] == str(directory)
    assert {checks[name]["status"] for name in ("file_system", "direct_io")} == {"warning"}
    assert checks["round_trip"]["cached_bytes"] > 0


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [("damage_write", "byte 5000 is wrong"), ("fail_write", "Input/o"), ("fail_sync", "Input/o")],
)
def test_the_round_trip_finds_a_bad_drive(tmp_path, fault, phrase):
    variables = preloading("cli_shim", tmp_path, SHIM=fault, TENSORFERRY_BACKEND="threads")
    variables["TENSORFERRY_DIRECT"] = "off"  # The shim damages one byte at a time.
    assert doctor(tmp_path, fails_with=phrase, env=variables)["round_trip"]["status"] == "failed"
    assert not list(tmp_path.iterdir())


def test_a_raid_of_nvme_drives_without_huge_pages(tmp_path):
    device = tmp_path.stat().st_dev
    array = f"dev/block/{os.major(device)}:{os.minor(device)}"
    files = {
        "kernel/mm/transparent_hugepage/enabled": "always madvise [never]",
        f"{array}/uevent": "MAJOR=9\nDEVNAME=md0",
        f"{array}/md/level": "raid0",
    }
    (tmp_path / array / "slaves").mkdir(parents=True)
    for name, width in {"nvme0n1": 4, "nvme1n1": 2}.items():
        (tmp_path / array / "slaves" / f"{name}p1").symlink_to(tmp_path / name / "p1")
        files |= {
            f"{name}/uevent": f"DEVNAME={name}",
            f"{name}/p1/uevent": f"DEVNAME={name}p1",
            f"{name}/p1/partition": 1,
            f"{name}/device/model": "Quick 9   ",
            f"{name}/device/device/current_link_speed": "16.0 GT/s PCIe",
            f"{name}/device/device/max_link_speed": "16.0 GT/s PCIe",
            f"{name}/device/device/current_link_width": width,
            f"{name}/device/device/max_link_width": 4,
        }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    checks = doctor(tmp_path, env=preloading("simulated_machine", tmp_path, SYS_ROOT=str(tmp_path)))
    drive = checks["drive"]
    assert (drive["raid_level"], drive["nvme_drives"], drive["status"]) == ("raid0", 2, "warning")
    assert 'nvme1n1p1 of nvme1n1 "Quick 9" at 16.0 GT/s PCIe x2 of a possible' in drive["summary"]
    assert (checks["huge_pages"]["mode"], checks["huge_pages"]["available"]) == ("never", False)


@pytest.mark.parametrize(
    ("gds", "phrase"),
    [
        (fake_gpu.ACTIVE, "active"),
        (fake_gpu.ABSENT, "cuFileDriverOpen"),
        (fake_gpu.COMPAT, "compatibility mode"),
        (fake_gpu.NO_FILE_SYSTEM, "Register"),
    ],
)
def test_gpudirect_gets_a_verdict_with_its_reason(tmp_path, gds, phrase):
    checks = doctor(tmp_path, env=os.environ | fake_gpu.variables(gds=gds))
    assert (checks["cuda"]["available"], checks["cuda"]["gpus"]) == (True, 2)
    assert checks["gpudirect"]["available"] == (gds == fake_gpu.ACTIVE)
    assert phrase.lower() in checks["gpudirect"]["summary"].lower()


def test_a_gpu_that_damages_data(tmp_path):
    cuda = doctor(tmp_path, env=os.environ | fake_gpu.variables(corrupts=True))["cuda"]
    assert (cuda["available"], "is wrong" in cuda["summary"]) == (False, True)
