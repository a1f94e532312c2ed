"""How our modules get into DeepSpeed's builders, and that they stay out unless asked for."""

import pytest
from deepspeed_support import no_compiler, run_code, switched_on
from support import run_python

CHECK = """
        import os, torch, deepspeed
        from deepspeed.accelerator import get_accelerator
        from deepspeed.ops import aio, gds, op_builder, pin_memory

        def is_usable(builder):
            return builder.NAME != "gds" or torch.cuda.is_available()

        offers = {"AsyncIOBuilder": "aio_handle", "GDSBuilder": "gds_handle",
                  "PinMemoryBuilder": "pin_handle", "UtilsBuilder": "cast_to_byte_tensor"}
        for name, member in offers.items():
            builder = getattr(op_builder, name)
            assert get_accelerator().get_op_builder(name) is builder
            assert get_accelerator().create_op_builder(name).is_compatible() == is_usable(builder)
            module = builder().load(verbose=False)
            assert getattr(module, member).__module__.startswith("tensorferry")
        for builder in (aio.AsyncIOBuilder, gds.GDSBuilder, pin_memory.PinMemoryBuilder,
                        op_builder.UtilsBuilder):
            assert builder().load().__name__.startswith("tensorferry")
            assert deepspeed.ops.__compatible_ops__[builder.NAME] == is_usable(builder)
        assert op_builder.QuantizerBuilder.load.__module__.startswith("deepspeed")
        assert type(deepspeed.__spec__.loader).__name__ == "SourceFileLoader"
        # What the launcher hands to its ranks, here and on other nodes.
        assert os.environ["TENSORFERRY_DEEPSPEED"] == "1"
        assert get_accelerator().export_envs().count("TENSORFERRY") == 1
        """


def test_the_switch_with_install_as_well(tmp_path):
    code = """
        import tensorferry.deepspeed
        tensorferry.deepspeed.install()
        """
    run_code(code + CHECK, tmp_path, switched_on(tmp_path))


def test_the_gds_op_needs_a_gpu(tmp_path):
    code = """
        import contextlib, io, torch
        from deepspeed.ops.op_builder import GDSBuilder

        builder = GDSBuilder()
        torch.cuda.device_count = lambda: 0
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert not builder.is_compatible(verbose=True)
        assert "CUDA is missing" in output.getvalue() and "CUDA is missing" in builder.error_log
        torch.cuda.device_count = lambda: 1
        assert builder.is_compatible()
        """
    run_code(code, tmp_path, switched_on(tmp_path))


def test_install_after_deepspeed_was_imported(tmp_path):
    code = """
        import sys, deepspeed
        from deepspeed.ops.op_builder import AsyncIOBuilder, GDSBuilder
        assert "tensorferry" not in sys.modules
        early = AsyncIOBuilder()
        assert not deepspeed.ops.__compatible_ops__["async_io"]

        import tensorferry.deepspeed
        assert early.load.__module__.startswith("deepspeed")
        tensorferry.deepspeed.install()
        assert early.load().__name__.startswith("tensorferry") and GDSBuilder().load().gds_handle
        """
    run_code(code + CHECK, tmp_path, no_compiler(tmp_path))


@pytest.mark.parametrize("value", [None, "", "0", "off", "1", "True"])
def test_start_up_imports_nothing_heavy_and_nothing_at_all_when_off(value):
    variables = {} if value is None else {"TENSORFERRY_DEEPSPEED": value}
    code = "import sys; print(*{'tensorferry', 'deepspeed', 'torch', 'numpy'} & set(sys.modules))"
    child = run_python(code, **variables)
    expected = "tensorferry\n" if value in ("1", "True") else "\n"
    assert (child.stdout, child.stderr) == (expected, "")


def test_a_misspelt_switch_is_an_error():
    child = run_python("import deepspeed", TENSORFERRY_DEEPSPEED="ture")
    assert "ValueError: TENSORFERRY_DEEPSPEED must be 1 or 0, not 'ture'" in child.stderr


@pytest.mark.parametrize("has_builders", [False, True])
@pytest.mark.parametrize(
    ("code", "switch"),
    [("import deepspeed", "1"), ("import tensorferry.deepspeed as d; d.install()", "0")],
)
def test_an_unknown_layout_is_an_error(tmp_path, has_builders, code, switch):
    files = {"__init__.py": "__version__ = '9.0'"}
    if has_builders:
        files["accelerator.py"] = "get_accelerator = object"
        files["ops/op_builder/__init__.py"] = "class OpBuilder: ..."
        files["ops/op_builder/all_ops.py"] = "ALL_OPS = {}"
    for name, text in files.items():
        (tmp_path / "deepspeed" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "deepspeed" / name).write_text(text)
    child = run_python(code, PYTHONPATH=str(tmp_path), TENSORFERRY_DEEPSPEED=switch)
    message = child.stderr.splitlines()[-1]
    assert message.startswith("RuntimeError: tensorferry cannot replace DeepNVMe in DeepSpeed 9.0")
    assert ("AsyncIOBuilder" if has_builders else "deepspeed.ops") in message
