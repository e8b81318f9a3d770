"""Pretrained networks by name: timm's logits, and a clear message for each way to fail."""

import json
import os
import socket
import threading
from functools import partial
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import python
from timm_weights import IMAGES, MEMBERS, write_member

from imgcls_jax import UserError, models, optimizers

VIT, REVISION = "vit_tiny_patch16_224", "0123456789" * 4


def initial(model, images=IMAGES):
    return jax.jit(partial(model.init, train=False))(jax.random.key(0), images)


def outputs(model, images=IMAGES):
    return jax.jit(partial(model.apply, train=False))(initial(model, images), images)


@pytest.mark.parametrize("architecture", MEMBERS)
@pytest.mark.slow
def test_logits_are_timms(architecture, tmp_path):
    with jax.default_matmul_precision("highest"):
        logits = outputs(models.pretrained(write_member(tmp_path, architecture)))
    np.testing.assert_allclose(logits, MEMBERS[architecture]["logits"], atol=1e-4, rtol=1e-5)


def test_it_brings_its_weights_into_another_module(tmp_path):
    features = partial(models.pretrained, write_member(tmp_path, VIT), num_classes=0)

    class Own(nn.Module):
        @nn.compact
        def __call__(self, images, *, train):
            return 2 * features()(images, train=train)

    np.testing.assert_allclose(outputs(Own()), 2 * outputs(features()), atol=1e-5)


def test_grey_images_are_taken_as_colour_ones(tmp_path):
    model, grey = models.pretrained(write_member(tmp_path, VIT)), IMAGES[..., :1]
    np.testing.assert_allclose(outputs(model, grey), outputs(model, grey.repeat(3, 3)), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "efficientnet_b0"}, "efficientnet_b0 is not a kind of network"),
        ({"architecture": "vit_base_patch16_clip_quickgelu_224"}, "not a kind of network"),
        ({"global_pool": "avg"}, "changed layout"),
        ({"model_args": {"num_heads": 4}}, "changed layout"),
        ({"pretrained_cfg": {}}, "is not timm's"),
        ({"architecture": "resnet18"}, "does not fit"),
    ],
)
def test_a_network_that_would_compute_something_else_is_refused(config, message, tmp_path):
    folder = write_member(tmp_path, VIT)
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | config))
    with pytest.raises(UserError, match=message):
        models.pretrained(folder)


def test_an_array_with_no_place_is_refused(tmp_path):
    path = write_member(tmp_path, VIT) / "model.safetensors"
    more = {"blocks.0.attn.q_norm.weight": np.ones(64, np.float32)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | more, path)
    with pytest.raises(UserError, match=r"has no blocks\.0\.attn\.q_norm"):
        initial(models.pretrained(tmp_path))


@pytest.mark.parametrize(
    "order",
    [
        ["pos_embed", "blocks_2", "blocks_10", "norm"],
        ["conv1", "layer1_0", "layer2_0"],
        ["stem_0", "stages_0_blocks_1", "stages_1_downsample_1", "stages_1_blocks_1", "head_norm"],
        ["conv_stem", "blocks_0_1", "blocks_1_0_conv", "conv_head"],
    ],
)
def test_layer_decay_rises_evenly_from_the_stem(order):
    params = {"backbone": dict.fromkeys(order, np.float32(1)), "head": np.float32(1)}
    optimizer = optimizers.layer_decay(optax.sgd, first=0.01)(optax.constant_schedule(2))
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    rates = [-updates["backbone"][name] for name in order]
    assert updates["head"] == -2
    ends_in_a_block = order[-1].startswith("layer")
    np.testing.assert_allclose(
        rates, np.geomspace(0.02, 2, len(order) + ends_in_a_block)[: len(order)], rtol=1e-5
    )


@pytest.fixture
def hub(tmp_path):
    """A stand-in for Hugging Face on this machine, and the files that it has been asked for."""
    root, asked = tmp_path / "hub", []
    (write_member(root / "timm" / "tiny", VIT) / "README.md").write_text("---\nlicense: mit\n---")
    other = write_member(root / "timm" / "other", VIT) / "config.json"
    other.write_text(other.read_text().replace(VIT, "efficientnet_b0"))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            _, owner, name, *_, file = f"{self.path}///".split("/")[:6]
            path = root / owner / name / file
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 401)
            headers = {"X-Repo-Commit": REVISION, "ETag": f'"{sha256(content).hexdigest()}"'}
            for header, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(header, value)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, asked
        server.shutdown()


def describe(name, port, home):
    code = (
        "from imgcls_jax import models; from imgcls_jax.cli.output import plain_errors\n"
        f"with plain_errors(): print(models.pretrained({name!r}).source.describe())"
    )
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home / "hf")}
    plain = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
    return python("-c", code, env=plain | settings, timeout=60)


def test_a_download_happens_once_and_is_described(hub, tmp_path):
    port, asked = hub
    first = describe("timm/tiny", port, tmp_path)
    assert REVISION in first.stdout, first.stderr
    assert "mit in README.md, but apache-2.0 in config.json" in first.stdout
    asked.clear()
    assert describe("timm/tiny", port, tmp_path).stdout == first.stdout and not asked


@pytest.mark.slow
def test_each_way_to_fail_has_its_own_message(hub, tmp_path):
    port, asked = hub
    assert "offers no model called timm/tinny" in describe("timm/tinny", port, tmp_path).stderr
    assert "offers no model called tiny" in describe("tiny", port, tmp_path).stderr
    assert "not a kind of network" in describe("timm/other", port, tmp_path).stderr
    assert not any("safetensors" in path for path in asked)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        offline = describe("timm/tiny", deaf.getsockname()[1], tmp_path)
    assert offline.returncode == 2 and "Retrying" not in offline.stderr
    assert "Cannot reach Hugging Face" in offline.stderr and "cifar10_quick" in offline.stderr
