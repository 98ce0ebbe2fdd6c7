"""An MTP layer from a second checkpoint, for a quantised release that has left its own out."""

import contextlib
import json
from dataclasses import replace

import pytest

from editing import INDEX, edit_json, linked_copy, read_json
from formats import FORMATS
from generate import TINY_MODEL, random_model, stored_model, write_checkpoint
from harness import DEVICE, EXPECTED, MODEL, SMALL, THREE_DRAFTS, winnow
from mock_hub import ID, MockHub

DRAFT_PREFIX = "model.layers.4."
HELLO = EXPECTED["chats"][0]


def drafts_from(model, **keys):
    return "--speculative-config", json.dumps({"model": str(model), "num_speculative_tokens": 3, **keys})


@pytest.fixture(scope="module")
def without_layer(tmp_path_factory):
    folder, tiny = tmp_path_factory.mktemp("int4"), stored_model(TINY_MODEL)
    shapes = {name: shape for name, shape in tiny.shapes.items() if not name.startswith(DRAFT_PREFIX)}
    write_checkpoint(replace(tiny, shapes=shapes), FORMATS["int4-int8mix"], folder)
    return folder


def failure(model, *arguments):
    result = winnow("generate", model, "--prompt", "Hello", *DEVICE, *SMALL, *arguments)
    assert result.returncode == 1, result.stderr
    return result.stderr


def check_drafts(server):
    assert server.complete(HELLO["prompt_ids"], temperature=0, max_tokens=100)["choices"][0]["text"] == HELLO["text"]
    assert server.draft_acceptance() > 0.5
    assert "drafts were accepted" not in server.log()


@pytest.mark.parametrize(
    "ranks", [(), ("-tp", "2", "--device-ids", "0,0"), ("-pp", "2", "--device-ids", "0,0")], ids=str
)
def test_the_layer_may_come_in_another_format(serve, without_layer, ranks):
    check_drafts(serve(without_layer, *drafts_from(MODEL), *ranks))


@pytest.mark.parametrize("config", [{"method": "ngram", "prompt_lookup_max": 1}, {"model": "[ngram]"}], ids=str)
def test_lookup_drafts_need_no_layer(serve, without_layer, config):
    server = serve(without_layer, "--speculative-config", json.dumps({**config, "num_speculative_tokens": 3}))
    assert server.complete(HELLO["prompt_ids"], temperature=0, max_tokens=100)["choices"][0]["text"] == HELLO["text"]
    accepted = server.metrics()["spec_decode_num_accepted_tokens_total"]
    server.complete([7] * 6, allowed_token_ids=[7], max_tokens=9)
    assert server.metrics()["spec_decode_num_accepted_tokens_total"] >= accepted + 3


def test_a_layer_from_another_model_gets_a_warning(serve, without_layer, tmp_path):
    write_checkpoint(random_model(stored_model(TINY_MODEL).config), FORMATS["bf16"], tmp_path)
    server = serve(without_layer, *drafts_from(tmp_path))
    assert server.complete(HELLO["prompt_ids"], temperature=0, max_tokens=100)["choices"][0]["text"] == HELLO["text"]
    assert server.log().count("check that the MTP layer belongs to this model") == 1


def test_only_the_layers_own_shards_are_downloaded(serve, without_layer, tmp_path):
    weight_map = read_json(TINY_MODEL / INDEX)["weight_map"]
    needed = {shard for name, shard in weight_map.items() if name.startswith(DRAFT_PREFIX)}
    assert needed < set(weight_map.values())
    with contextlib.closing(MockHub()) as hub:
        hub.publish({path.name: path.read_bytes() for path in TINY_MODEL.iterdir()}, "with-mtp")
        variables = dict(HF_HOME=str(tmp_path), HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0")
        check_drafts(serve(without_layer, *drafts_from(ID, revision="with-mtp"), **variables))
        assert {name for name in hub.downloaded() if name.endswith(".safetensors")} == needed


def test_the_plan_counts_the_layer_in_its_own_format(without_layer):
    def draft_bytes(*arguments):
        return json.loads(winnow("plan", *arguments, "--gpus", "8GiB", "--json").stdout)["ranks"][0][
            "draft_weight_bytes"
        ]

    assert draft_bytes(without_layer, *drafts_from(MODEL)) == draft_bytes(MODEL, *THREE_DRAFTS) > 0


def test_a_missing_or_foreign_layer_is_refused(without_layer, tmp_path):
    assert 'set "model" in --speculative-config' in failure(without_layer, *THREE_DRAFTS)
    assert f"{without_layer} cannot draft with MTP: it has no {DRAFT_PREFIX}*" in failure(
        MODEL, *drafts_from(without_layer)
    )
    assert "The draft model's folder must have a config.json" in failure(MODEL, *drafts_from(tmp_path))
    edit_json(linked_copy(TINY_MODEL, tmp_path) / "config.json", vocab_size=2048)
    assert "describes another architecture" in failure(MODEL, *drafts_from(tmp_path))
