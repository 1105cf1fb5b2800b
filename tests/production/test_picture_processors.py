"""A picture model gets what its own library would give it, from any source and for any picture."""

import base64
import json
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from torch import nn

import extractlab
from extractlab.errors import InputError
from extractlab.models.formats.image_processors import steps_of
from extractlab.models.formats.picture_networks import PictureNetwork
from extractlab.models.options import ModelOptions
from extractlab.models.storage.victims import StoredVictim, restore_victim, store_victim
from extractlab.rows.photos import Resize
from extractlab.workflows.opening import Sources, open_sources

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

LABELS = ["zebra", "ant", "moth"]  # not in sorted order
SIDE, SHORTER = {"height": 32, "width": 32}, {"shortest_edge": 36}
STRETCHED, CROPPED = {"size": SIDE}, {"size": SHORTER, "crop_size": SIDE}
PROCESSORS = [
    *((name, STRETCHED) for name in ("ViT", "Beit", "Segformer", "Siglip", "Pvt", "EfficientNet", "Donut")),
    *((name, CROPPED) for name in ("Bit", "CLIP", "MobileNetV1", "MobileNetV2", "MobileViT", "Levit")),
    *((name, {"size": SIDE, "crop_size": SIDE}) for name in ("DeiT", "PoolFormer")),
    ("Perceiver", {"size": SIDE, "crop_size": {"height": 36, "width": 36}}),
    ("ConvNext", {"size": {"shortest_edge": 32}}),
    ("PPLCNet", {"crop_size": SIDE, "resize_short": 36}),
    ("EfficientNet", {**STRETCHED, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ("EfficientNet", {**STRETCHED, "do_normalize": False}),
    ("ViT", {**STRETCHED, "do_rescale": False}),
    ("DeiT", {"size": {"height": 20, "width": 24}, "crop_size": SIDE}),
]
BYTES = np.random.default_rng(0).integers(256, size=(6, 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
CLASSES = np.arange(len(BYTES)) % 3


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Pictures of every mode, of which the first has the models' size."""
    folder = tmp_path_factory.mktemp("photos")
    sizes = [(32, 32), (50, 21), (17, 40), (90, 70), (33, 32), (64, 64)]
    for k, (size, mode) in enumerate(zip(sizes, ("RGB", "L", "RGBA", "P", "CMYK", "LA"), strict=True)):
        picture = PIL.Image.fromarray(BYTES[k]).resize(size).convert(mode)
        if "A" in mode:
            picture.putalpha(100)
        (folder / LABELS[k % 3]).mkdir(exist_ok=True)
        picture.save(folder / LABELS[k % 3] / f"{k}.{'jpg' if mode == 'CMYK' else 'png'}")
    return folder


def files(photos):
    return sorted(photos.glob("*/*"))


def in_rgb(photos):
    return [PIL.Image.open(path).convert("RGB") for path in files(photos)]


def vit():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 8, "image_size": 32}
    config = transformers.ViTConfig(
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=0.5,
        id2label=dict(enumerate(LABELS)),
        **sizes,
    )
    return transformers.ViTForImageClassification(config).eval()


def timm_network(name="test_resnet", arguments=None, **settings):
    torch.manual_seed(0)
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.8, **settings}
    network = timm.create_model(name, num_classes=3, pretrained_cfg_overlay=settings, **arguments or {})
    nn.init.normal_(network.get_classifier().weight, std=1)
    network.pretrained_cfg["label_names"] = LABELS
    return network.eval()


def by_timm(network, pictures, **settings):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network) | settings)
    return network(torch.stack([transform(each) for each in pictures]))


def assert_reads(model, data, logits, **options):
    """The model answers so here, in a worker and out of a bundle. Returns it and its data."""
    victim, data = open_sources(Sources(model, data, options=ModelOptions(**options)))
    stored, kept = store_victim(victim, data.rows.x)
    restored = restore_victim(StoredVictim.model_validate_json(stored.model_dump_json(), strict=True), kept)
    for each in (pickle.loads(pickle.dumps(victim)), restored):
        torch.testing.assert_close(each.logits(data.rows.x).float(), logits.detach(), atol=2e-4, rtol=1e-4)
    assert stored.picture is None or restored.inputs.resize == victim.inputs.resize
    return victim, data


@pytest.mark.parametrize("backend", ["", "Pil"])
@pytest.mark.parametrize(("name", "settings"), PROCESSORS)
def test_the_two_steps_repeat_every_processor(name, settings, backend, photos):
    if not hasattr(transformers, f"{name}ImageProcessor{backend}"):
        pytest.skip("This version of transformers has no such processor.")
    processor = getattr(transformers, f"{name}ImageProcessor{backend}")(**settings)
    resize, mean, std = steps_of(processor, 3, name)
    network = PictureNetwork(nn.Identity(), "", mean, std, resize.bgr)
    for picture in in_rgb(photos):
        found = network(torch.tensor(resize(picture))[None] / 255)
        wanted = processor(picture, return_tensors="pt")["pixel_values"].float()
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-5)
    red = resize(PIL.Image.new("RGB", (32, 32), "red"))
    assert red[:, 16, 16].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("Siglip2", {}, "spatial_shapes, and not one picture"),
        ("ImageGPT", {"clusters": np.eye(3)}, "input_ids"),
        ("ViT", {"do_resize": False}, "depends on the picture"),
    ],
)
def test_a_processor_that_gives_no_picture_of_one_size_is_refused(name, settings, cause):
    with pytest.raises(InputError, match=cause):
        steps_of(getattr(transformers, f"{name}ImageProcessor")(**settings), 3, name)


@pytest.mark.parametrize("source", ["folder", "object", "pipeline"])
@pytest.mark.parametrize(("name", "settings"), [("MobileViT", CROPPED), ("EfficientNet", STRETCHED)])
def test_hugging_face_models_read_files_and_arrays_as_their_library(name, settings, source, photos, tmp_path):
    network, processor = vit(), getattr(transformers, f"{name}ImageProcessor")(**settings)
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model = {
        "folder": lambda: tmp_path,
        "object": lambda: transformers.AutoModelForImageClassification.from_pretrained(tmp_path),
        "pipeline": lambda: transformers.pipeline("image-classification", network, image_processor=processor),
    }[source]()

    def logits(pictures):
        return network(**processor(pictures, return_tensors="pt")).logits

    _, data = assert_reads(model, photos, logits(in_rgb(photos)))
    assert data.rows.y.tolist() == [LABELS.index(path.parent.name) for path in files(photos)]
    _, data = assert_reads(model, (BYTES, CLASSES), logits([*map(PIL.Image.fromarray, BYTES)]))
    assert data.rows.inputs.shape == BYTES.shape[1:]
    assert any("--size 32x32" in note for note in data.notes) == (settings is CROPPED)


def test_a_server_reverses_the_colours_once_and_size_keeps_that(photos, served, tmp_path):
    network, processor = vit(), transformers.MobileViTImageProcessor(**CROPPED)
    pipeline = transformers.pipeline("image-classification", network, image_processor=processor)
    texts = [base64.b64encode(path.read_bytes()).decode() for path in files(photos)]
    answer = served(pipeline, photos).post("/predict", json={"input": texts}).json()
    scored = [{each["label"]: each["score"] for each in pipeline(str(path))} for path in files(photos)]
    np.testing.assert_allclose(
        answer["probabilities"], [[row[k] for k in LABELS] for row in scored], atol=1e-4
    )
    cropped = torch.tensor(BYTES).permute(0, 3, 1, 2).flip(1) / 255
    assert_reads(pipeline, (BYTES, CLASSES), network(cropped).logits, size=Resize.parse(32))


def test_whole_numbers_of_any_type_are_bytes_to_a_processor():
    network, processor = vit(), transformers.CLIPImageProcessor(**CROPPED)
    pipeline = transformers.pipeline("image-classification", network, image_processor=processor)
    logits = network(**processor([*map(PIL.Image.fromarray, BYTES)], return_tensors="pt")).logits
    assert_reads(pipeline, (BYTES.astype(np.int64), CLASSES), logits)
    with pytest.raises(InputError, match="Store them as uint8"):
        extractlab.check(pipeline, (BYTES[:, :24, :24] * np.uint16(257), CLASSES))


def test_an_object_keeps_its_labels_where_the_user_prepares_the_pictures():
    network, named = vit().train(), np.array(LABELS)[CLASSES]
    prepared = (torch.tensor(BYTES).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    logits = vit()(prepared).logits
    _, data = assert_reads(network, (BYTES, named), logits, mean=(0.5,), std=(0.25,))
    assert (data.rows.y.tolist(), network.training) == (CLASSES.tolist(), True)
    victim, _ = assert_reads(network, (prepared, CLASSES), logits)
    assert any("without an image processor" in note for note in victim.notes)
    network.classifier = nn.Linear(8, 2)
    assert open_sources(Sources(network, (prepared, CLASSES % 2)))[0].class_names is None


def test_a_pipeline_of_another_task_is_refused():
    pipeline = transformers.pipeline(
        "image-feature-extraction", vit().vit, image_processor=transformers.ViTImageProcessor(**STRETCHED)
    )
    with pytest.raises(InputError, match="no image classifier"):
        extractlab.check(pipeline, (BYTES, CLASSES))


@pytest.mark.parametrize(
    "settings",
    [{}, {"crop_mode": "squash"}, {"crop_mode": "border"}, {"input_size": (3, 32, 48)}, {"crop_pct": 1.15}],
)
def test_timm_models_read_files_and_arrays_as_their_library(settings, photos, tmp_path):
    network = timm_network(**settings)
    timm.models.save_for_hf(network, tmp_path, {"label_names": LABELS}, safe_serialization=True)
    for model in (tmp_path, network):
        victim, _ = assert_reads(model, photos, by_timm(network, in_rgb(photos)))
        assert victim.class_names == tuple(LABELS)
        assert_reads(model, (BYTES, CLASSES), by_timm(network, map(PIL.Image.fromarray, BYTES)))


def test_a_timm_transformer_keeps_the_size_for_which_it_was_built(photos):
    network = timm_network("test_vit", {"img_size": 48}, input_size=(3, 160, 160))
    assert_reads(network, photos, by_timm(network, in_rgb(photos), input_size=(3, 48, 48)))


def test_a_timm_object_takes_prepared_rows_of_any_size():
    network, x = timm_network(), torch.tensor(BYTES[:, :24, :24]).permute(0, 3, 1, 2)
    assert_reads(network, (x / 100 - 1, CLASSES), network(x / 100 - 1))
    assert_reads(network, (x, CLASSES), network(x / 255), scale=255.0)
    grey = timm_network(arguments={"in_chans": 1})
    assert_reads(grey, (x[:, :1], CLASSES), grey(x[:, :1] / 255))


def test_a_timm_model_inside_transformers_is_read_as_both_read_it(photos, tmp_path):
    network = timm_network()
    timm.models.save_for_hf(network, tmp_path / "timm", {"label_names": LABELS}, safe_serialization=True)
    config = json.loads((tmp_path / "timm" / "config.json").read_text())
    config.pop("model_args", None)  # transformers fails on a number of classes there
    (tmp_path / "timm" / "config.json").write_text(json.dumps(config))
    pipeline = transformers.pipeline("image-classification", str(tmp_path / "timm"))
    pipeline.model.save_pretrained(tmp_path / "wrapper")
    for model in (pipeline, pipeline.model, tmp_path / "wrapper"):
        victim, _ = assert_reads(model, photos, by_timm(network, in_rgb(photos)))
        assert victim.class_names == tuple(LABELS)
