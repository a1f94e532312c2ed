"""The names in torch's pickles. Importing this does not import torch."""

# What makes a tensor of a storage, whose class gives the dtype.
REBUILD_OLDEST = "torch._utils._rebuild_tensor"
REBUILD_TYPED = "torch._utils._rebuild_tensor_v2"
# Likewise, with the dtype as an argument.
REBUILD_UNTYPED = "torch._utils._rebuild_tensor_v3"
# Its arguments are another such call, the tensor's class, that call's arguments, and attributes.
REBUILD_WITH_CLASS = "torch._tensor._rebuild_from_type_v2"
REBUILD_PARAMETER = "torch._utils._rebuild_parameter"
# Its arguments are a tensor, two that don't matter here, and attributes.
REBUILD_WITH_ATTRIBUTES = "torch._utils._rebuild_parameter_with_state"
# The first argument of each is a tensor with the same values.
WRAPPERS = (
    REBUILD_PARAMETER,
    REBUILD_WITH_ATTRIBUTES,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
)
# What these make, which their names would not tell a user.
DESCRIPTIONS = {
    "torch._utils._rebuild_sparse_tensor": "a sparse tensor",
    "torch._utils._rebuild_qtensor": "a quantized tensor",
    "torch._utils._rebuild_nested_tensor": "a nested tensor",
    "torch._utils._rebuild_meta_tensor_no_storage": "a tensor on the meta device, with no data",
    "_codecs.encode": "a bytes object",
    **{
        f"numpy.{core}.{maker}": f"a NumPy {what}"
        for core in ("core", "_core")
        for maker, what in {
            "multiarray.scalar": "number",
            "multiarray._reconstruct": "array",
            "numeric._frombuffer": "array",
        }.items()
    },
}
STORAGE_DTYPES = {
    f"torch.{kind}Storage": f"torch.{dtype}"
    for kind, dtype in {
        "Bool": "bool",
        "Byte": "uint8",
        "Char": "int8",
        "Short": "int16",
        "Int": "int32",
        "Long": "int64",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Float": "float32",
        "Double": "float64",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
    }.items()
}
