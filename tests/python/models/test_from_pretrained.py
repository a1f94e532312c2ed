"""from_pretrained and save_pretrained, beside transformers' own, on tiny generated models."""

import errno
import json
import threading
import weakref

import pytest
import safetensors.torch
import torch
from support import require
from tiny_models import (
    ARCHITECTURES,
    TOKENS,
    assert_same_outputs,
    assert_same_weights,
    class_of,
    is_streamed,
    make,
    quarter_of,
    transformers,
)

import tensorferry as ferry
from tensorferry._compat import transformers as compat
from tensorferry.torch._safetensors import saving
from tensorferry.transformers import from_pretrained

WEIGHTS = "model.safetensors"
UP = "model.layers.1.mlp.up_proj.weight"
LIMIT = 160_000  # About a quarter of the Llama.


def both(folder, kind="llama", **options):
    resident = class_of(kind).from_pretrained(folder, **options)
    limit = quarter_of(resident)
    model = from_pretrained(folder, memory_limit=limit, model_class=class_of(kind), **options)
    assert type(model) is type(resident)
    assert is_streamed(model)
    assert_same_weights(model, resident)
    return model, resident


def edit(folder, change):
    tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    safetensors.torch.save_file(change(tensors), folder / WEIGHTS, {"format": "pt"})


def without(name):
    return lambda tensors: {key: each for key, each in tensors.items() if key != name}


def saved(folder):
    """The tensors of all its shards."""
    shards = [safetensors.torch.load_file(file) for file in folder.glob("*.safetensors")]
    assert len(shards) > 1
    return {name: tensor for shard in shards for name, tensor in shard.items()}


@pytest.fixture
def llama(tmp_path):
    make("llama").save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loads_runs_and_saves_as_transformers_does(tmp_path, kind):
    make(kind).save_pretrained(tmp_path / "model", max_shard_size=200_000)
    model, resident = both(tmp_path / "model", kind)
    assert not model.training
    assert_same_outputs(model, resident)
    model.save_pretrained(tmp_path / "ours", max_shard_size=300_000)
    resident.save_pretrained(tmp_path / "theirs", max_shard_size=300_000)
    torch.testing.assert_close(saved(tmp_path / "ours"), saved(tmp_path / "theirs"), rtol=0, atol=0)
    assert_same_weights(class_of(kind).from_pretrained(tmp_path / "ours"), resident)
    assert ferry.verify(tmp_path / "ours").checksummed


def layout(folder):
    shards = {file.name: set(safetensors.torch.load_file(file)) for file in folder.glob("*sors")}
    return shards, {file.name for file in folder.iterdir()}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("old", "new"), [("200KB", "200KB"), ("200KB", "20KB"), ("200KB", "1GB"), ("1GB", "200KB")]
)
def test_a_save_over_shards_leaves_the_old_model_or_the_new(tmp_path, monkeypatch, kind, old, new):
    original, folder = make(kind), tmp_path / "model"
    original.save_pretrained(folder, max_shard_size=old)
    model = from_pretrained(folder, memory_limit=quarter_of(original), swap_dir=tmp_path)
    resident, before = class_of(kind).from_pretrained(folder), layout(folder)
    with torch.no_grad():
        for each in (*model.parameters(), *resident.parameters()):
            each.mul_(2)

    def fail_at_the_last_layer(name, tensor, check=saving.checked_spec):
        if name == "model.norm.weight":
            raise OSError(errno.ENOSPC, "full")
        return check(name, tensor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(saving, "checked_spec", fail_at_the_last_layer)
        model.save_pretrained(folder, max_shard_size=new)
    assert layout(folder) == before
    assert_same_weights(class_of(kind).from_pretrained(folder), original)

    model.save_pretrained(save_directory=folder, max_shard_size=new)
    model.save_pretrained(tmp_path / "fresh", max_shard_size=new)
    assert layout(folder) == layout(tmp_path / "fresh")
    assert_same_weights(class_of(kind).from_pretrained(folder), resident)


def test_old_shards_with_other_names_are_removed(tmp_path):
    make("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    before, index = layout(tmp_path), tmp_path / f"{WEIGHTS}.index.json"
    index.write_text(index.read_text().replace('"model-0', '"model.safetensors-0'))
    for name in before[0]:
        (tmp_path / name).rename(tmp_path / name.replace("model-", "model.safetensors-"))
    both(tmp_path)[0].save_pretrained(tmp_path, max_shard_size="200KB")
    assert layout(tmp_path)[1] == before[1]


def test_a_variant_is_saved_beside_the_shards(tmp_path):
    make("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    (shards, _), (model, resident) = layout(tmp_path), both(tmp_path)
    model.save_pretrained(tmp_path, variant="other")
    assert layout(tmp_path)[0].keys() == {*shards, "model.other.safetensors"}
    assert_same_weights(class_of("llama").from_pretrained(tmp_path, variant="other"), resident)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "t5"])
def test_another_dtype_spares_what_transformers_keeps_in_float32(tmp_path, kind):
    make(kind).save_pretrained(tmp_path)
    model, resident = both(tmp_path, kind, dtype="float16")
    dtypes = {each.dtype for each in model.parameters()}
    assert dtypes == ({torch.float16, torch.float32} if kind == "t5" else {torch.float16})
    assert_same_outputs(model, resident, tolerance=2e-2)
    model.save_pretrained(tmp_path / "half")
    assert_same_weights(class_of(kind).from_pretrained(tmp_path / "half"), resident)


@pytest.mark.parametrize("shards", [1, 3])
def test_torchs_format_in_which_both_tied_names_stand(tmp_path, shards):
    original = make("llama")
    original.config.save_pretrained(tmp_path)
    state = original.state_dict()
    files = {name: f"part-{at % shards}.bin" for at, name in enumerate(state)}
    if shards == 1:
        torch.save(state, tmp_path / "pytorch_model.bin")
    else:
        for file in set(files.values()):
            torch.save({n: t for n, t in state.items() if files[n] == file}, tmp_path / file)
        index = json.dumps({"metadata": {}, "weight_map": files})
        (tmp_path / "pytorch_model.bin.index.json").write_text(index)
    model, resident = both(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_outputs(model, resident)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {n.removeprefix("model."): t for n, t in tensors.items()},
        lambda tensors: {n.replace("model.embed_tokens", "lm_head"): t for n, t in tensors.items()},
        lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1},
        lambda tensors: tensors | {"unknown": torch.ones(3)},
    ],
    ids=["no prefix", "the other tied name", "tied names that differ", "one too many"],
)
def test_names_are_mapped_as_transformers_maps_them(llama, change):
    edit(llama, change)
    assert_same_outputs(*both(llama))


def test_options_reach_transformers(tmp_path):
    original = make("llama")
    original.generation_config.max_new_tokens = original.generation_config.min_new_tokens = 3
    original.save_pretrained(tmp_path / "inner", variant="small")
    options = {"subfolder": "inner", "variant": "small", "attn_implementation": "eager"}
    model, _ = both(tmp_path, **options, rms_norm_eps=0.5)
    assert model.config.rms_norm_eps == 0.5
    assert model.generate(TOKENS).shape == (1, TOKENS.numel() + 3)
    model, report = from_pretrained(
        tmp_path, memory_limit="1G", output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    assert_same_outputs(model, original)


def test_an_adapters_folder_streams_its_base(llama, tmp_path):
    peft = require("peft")
    base = class_of("llama").from_pretrained(llama)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(base, settings).save_pretrained(tmp_path / "adapter")
    assert_same_outputs(*both(tmp_path / "adapter"))


def test_saving_over_its_own_checkpoint(tmp_path):
    original = make("qwen3_moe")
    original.save_pretrained(tmp_path, max_shard_size=200_000)
    model = from_pretrained(tmp_path, memory_limit=quarter_of(original))
    model.save_pretrained(tmp_path, max_shard_size=300_000)
    assert_same_outputs(model, original)
    assert_same_weights(class_of("qwen3_moe").from_pretrained(tmp_path), original)


def test_a_speech_model_loads_without_the_mask_that_only_training_uses(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 4}
    convolutions = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10]}
    config = transformers.Wav2Vec2Config(**sizes, **convolutions, num_conv_pos_embeddings=4)
    resident, sound = transformers.Wav2Vec2ForCTC(config).eval(), torch.randn(1, 100)
    resident.save_pretrained(tmp_path)
    edit(tmp_path, without("wav2vec2.masked_spec_embed"))
    model = from_pretrained(tmp_path, memory_limit=quarter_of(resident), model_class=type(resident))
    assert is_streamed(model)
    assert torch.equal(model(sound).logits, resident(sound).logits)


def test_a_pipeline_leaves_it_on_the_cpu_of_a_machine_with_a_gpu(llama, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        model, resident = both(llama)
    with monkeypatch.context() as patch:
        patch.setattr("transformers.pipelines.base.is_torch_cuda_available", lambda: True)
        assert transformers.FeatureExtractionPipeline(model).device == torch.device("cpu")
    assert_same_outputs(model, resident)
    model.save_pretrained(tmp_path / "copy")
    assert_same_weights(class_of("llama").from_pretrained(tmp_path / "copy"), resident)


def test_a_dropped_model_goes_at_once(llama):
    model = from_pretrained(llama, memory_limit=LIMIT)
    model.generate(TOKENS, max_new_tokens=2)
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (without(UP), RuntimeError, f"Missing: {UP}$"),
        (without("model.embed_tokens.weight"), RuntimeError, "Missing: model.embed_tokens.weight$"),
        (lambda t: t | {UP: t[UP][1:]}, RuntimeError, rf"{UP} is \(95, 64\), not \(96, 64\)"),
        (lambda t: t | {UP: t[UP].to(torch.int8)}, ValueError, f"quantized.*{UP}"),
        (lambda t: t | {UP: t[UP].to(torch.float8_e4m3fn)}, ValueError, f"quantized.*{UP}"),
    ],
)
def test_weights_that_do_not_fit_are_named(llama, change, error, words):
    edit(llama, change)
    with pytest.raises(error, match=words):
        from_pretrained(llama, memory_limit=LIMIT)
    class_of("llama").from_config(make("llama").config).save_pretrained(llama)
    assert not is_streamed(class_of("llama").from_pretrained(llama))


@pytest.mark.parametrize(("part", "fused"), [("up", "gate_up_proj"), ("down", "down_proj")])
def test_a_missing_expert_is_named_by_what_it_belongs_to(tmp_path, part, fused):
    make("qwen3_moe").save_pretrained(tmp_path)
    edit(tmp_path, without(f"model.layers.1.mlp.experts.3.{part}_proj.weight"))
    with pytest.raises(RuntimeError, match=f"model.layers.1.mlp.experts.{fused}"):
        from_pretrained(tmp_path, memory_limit=LIMIT)


@pytest.mark.parametrize("method", ["gptq", "mxfp4", "unheard-of"])
def test_a_quantized_model_is_refused_by_its_method(llama, method):
    config = json.loads((llama / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4}
    (llama / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"quantized with {method}"):
        from_pretrained(llama, memory_limit=LIMIT)


@pytest.mark.parametrize(
    "option", [{"device_map": "auto"}, {"device_map": 0}, {"load_in_4bit": True}, {"tp_size": 2}]
)
def test_options_that_place_or_quantize_weights_are_refused(option):
    with pytest.raises(TypeError, match=f"does not take {next(iter(option))}"):
        from_pretrained("not looked for", memory_limit=LIMIT, **option)


def test_a_bad_limit_is_refused_before_any_download():
    with pytest.raises(ValueError, match="eight"):
        from_pretrained("not looked for", memory_limit="eight")


def test_another_thread_keeps_transformers_own_steps(llama):
    loaded = []
    thread = threading.Thread(
        target=lambda: loaded.append(class_of("llama").from_pretrained(llama))
    )
    with compat.replacing(load_weights=lambda *_: 1 / 0):
        thread.start()
        thread.join()
        with pytest.raises(ZeroDivisionError):
            class_of("llama").from_pretrained(llama)
    assert_same_weights(loaded[0], make("llama"))


def test_an_unknown_release_is_refused(llama, monkeypatch):
    monkeypatch.delattr(transformers.modeling_utils, "get_hf_quantizer")
    with pytest.raises(RuntimeError, match="does not know transformers"):
        from_pretrained(llama, memory_limit=LIMIT)
