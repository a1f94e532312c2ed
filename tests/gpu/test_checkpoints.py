import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from tensors import MIB, assert_same, random_bytes, random_floats

import tensorferry as ferry
import tensorferry.dcp
import tensorferry.torch as ours

CPU = torch.device("cpu")
STATE = {
    "weight": random_floats(700, 1100),
    "transposed": random_floats(30, 50).t(),
    "half": random_floats(1001, dtype=torch.bfloat16),
    "odd": random_bytes(MIB + 1),
    "scalar": random_floats(),
    "empty": random_floats(0, 3),
}
FORMATS = {
    "safetensors": (ours.save_file, lambda path, device: ours.load_file(path, device=str(device))),
    "zip": (ours.save, lambda path, device: ours.load(path, map_location=device)),
}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def on(device):
    return {name: tensor.to(device, copy=True) for name, tensor in STATE.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_a_save_in_place(device, path, name):
    save, load = FORMATS[name]
    save(on(device), path, atomic=False)
    assert_same(load(path, CPU), STATE, CPU)
    path.unlink()
    with path.open("w+b"):  # An open, empty file is written in any order.
        save(on(device), path)
    assert_same(load(path, CPU), STATE, CPU)


def test_safetensors(device, other_device, path):
    ours.save_file(on(device), path)
    assert_same(safetensors.torch.load_file(path), STATE, CPU)
    assert_same(ours.load_file(path, device=str(other_device)), STATE, other_device)
    with ours.safe_open(path, "pt", device=str(device)) as file:
        parts = {"odd": file.get_tensor("odd"), "weight": file.get_slice("weight")[5:9, 100:]}
    assert_same(parts, {"odd": STATE["odd"], "weight": STATE["weight"][5:9, 100:]}, device)


def test_a_model_is_filled_in_place(device, path):
    saved, model = (torch.nn.Linear(600, 500).to(device) for _ in range(2))
    address = model.weight.data_ptr()
    ours.save_model(saved, path)
    ours.load_model(model, path)
    assert_same(model.state_dict(), saved.state_dict(), device)
    assert model.weight.data_ptr() == address


def test_zip(device, other_device, path):
    ours.save(on(device), path)
    assert_same(torch.load(path, map_location="cpu"), STATE, CPU)
    assert_same(ours.load(path), STATE, device)
    for place in (other_device, str(other_device), {str(device): str(other_device)}):
        assert_same(ours.load(path, map_location=place), STATE, other_device)
    assert_same(ours.load(path, map_location="cpu"), STATE, CPU)


def test_zip_from_torch_keeps_shared_storage(device, path):
    whole = STATE["weight"].to(device)
    torch.save({"whole": whole, "row": whole[3]}, path)
    loaded = ours.load(path)
    assert_same(loaded, {"whole": whole, "row": whole[3]}, device)
    assert loaded["row"].data_ptr() == loaded["whole"][3].data_ptr()


@pytest.mark.parametrize(("save", "load"), FORMATS.values(), ids=FORMATS)
def test_checksums_are_written_and_checked(device, path, save, load):
    save(on(device), path)
    assert ferry.verify(path).checksummed >= len(STATE) - 1
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
    with pytest.raises(ferry.ChecksumError):
        load(path, device)


@pytest.mark.parametrize(("save", "load"), FORMATS.values(), ids=FORMATS)
def test_a_save_follows_the_current_stream(device, path, side_stream, copy_late, save, load):
    source = STATE["odd"].to(device)
    result = torch.zeros_like(source)
    copy_late(result, source)
    save({"odd": result}, path)
    assert_same(load(path, CPU), {"odd": STATE["odd"]}, CPU)


@pytest.mark.parametrize(("name", "kind"), [("a.safetensors", "safetensors"), ("a.pt", "zip")])
def test_async_save_takes_a_snapshot(device, tmp_path, side_stream, copy_late, name, kind):
    state, source = on(device), STATE["odd"].to(device)
    state["odd"].zero_()
    copy_late(state["odd"], source)
    future = ours.async_save(state, tmp_path / name)
    for tensor in state.values():
        tensor.zero_()
    future.result()
    assert_same(FORMATS[kind][1](tmp_path / name, device), STATE, device)


def test_distributed_checkpoint(device, other_device, path, side_stream, copy_late):
    state, source = on(device), STATE["odd"].to(device)
    state["odd"].zero_()
    copy_late(state["odd"], source)
    dcp.save(state, storage_writer=tensorferry.dcp.Writer(path), no_dist=True)
    for reader, home in [(tensorferry.dcp.Reader, other_device), (dcp.FileSystemReader, CPU)]:
        loaded = {name: torch.zeros_like(tensor, device=home) for name, tensor in STATE.items()}
        dcp.load(loaded, storage_reader=reader(path), no_dist=True)
        assert_same(loaded, STATE, home)
