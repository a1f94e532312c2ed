"""What the tests use that some supported release of torch lacks."""

import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tensorferry._compat.lookup import find


def has(feature):
    """From 2.16 on everything is there, so a renamed feature can't switch its test off."""
    assert feature or torch.__version__ < "2.16"
    return bool(feature)


def needs(feature, what):
    return pytest.mark.skipif(not has(feature), reason=f"torch {torch.__version__} has no {what}")


def takes(function, parameter):
    return has(parameter in inspect.signature(function).parameters)


SAVES_WITHOUT_COLLECTIVES = takes(dcp.save, "use_collectives")
CACHES_PLANS = takes(dcp.DefaultSavePlanner, "enable_plan_caching")
REFUSES_ADDRESSES = has(find("torch._C", "_set_storage_data_ptr_access_error_msg"))
StreamTransformExtension = find(f"{dcp.__name__}._extension", "StreamTransformExtension")
SerializationFormat = find(f"{dcp.__name__}.filesystem", "SerializationFormat")
serialization_config = find("torch.utils.serialization", "config")


def let_fsdp_run_on_cpus():
    """FSDP2 calls two methods that torch 2.6's stand-in for a stream lacks."""
    for name in ("record_event", "wait_event"):
        if not has(hasattr(torch.cpu.Stream, name)):
            setattr(torch.cpu.Stream, name, lambda *_: None)
