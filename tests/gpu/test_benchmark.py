from benchmarks.suites import gpu as benchmark


def test_the_benchmark_runs_and_checks_its_bytes(device, tmp_path, capsys):
    benchmark.main([f"--device={device}", f"--dir={tmp_path}", "--size=2M", "--rounds=1"])
    output = capsys.readouterr().out
    for name in ("tensorferry, staged", "tensorferry.torch", "safetensors", "through the host"):
        assert f"| {name}" in output
    assert not list(tmp_path.iterdir())
