"""Our tokenizer against `tokenizers`."""

import json
import re
from random import Random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from public_hub import public_file
from text_driver import ROOT, TINY_MODEL, Refused

# fmt: off
FRAGMENTS = [
    "the", " the", "Hello", " world", "don't", "I'LL", "we'Ve", "'\u017f", "a", "aa", "aaa", "ab", "x_y", "0", "42",
    "1234567", "3.14", "\u0663\u0664", "½", "\u2167", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n", "\x0b",
    "\x1c", "\x85", "\xa0", "\u180e", "\u2003", "\u2028", "\u3000", "\u200b", "\ufeff", "\0", "\x7f", ".", "...", "!?",
    "--", "(", "]", "$", "€", "\\", "北京", "天气", "ひらがな", "カタカナ", "한국어", "\u1112\u1161\u11ab", "Привет",
    "مرحبا", "नमस्ते", "\u0958", "é", "e\u0301", "\u0323", "\u0307", "\u212b", "\ufb01", "🌾", "👩\u200d🔬", "\U0010ffff",
    "<|user|>", "<|user", "<think>", "</think>", "<think>>", "<<", "[gMASK]", "<\uff5cbos\uff5c>", "cafe\u0301", "café",
]
# fmt: on

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]


def random_texts(seed, count):
    rng = Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(24))) for _ in range(count)]


def splits(*patterns):
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]


def train(steps, use_regex=False, nfc=False, ignore_merges=False, every_byte=True):
    """A tokenizer trained on unsplit text, so that a cut in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()} if every_byte else {"limit_alphabet": 80}
    trainer = trainers.BpeTrainer(vocab_size=3000, show_progress=False, **alphabet)
    tokenizer.train_from_iterator(random_texts(0, 3000), trainer)
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level])
    tokenizer.normalizer = normalizers.NFC() if nfc else normalizers.Sequence([])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|user|>", "<\uff5cbos\uff5c>"])
    tokenizer.add_tokens(["<think>", "<think>>", "café ", AddedToken("think>", normalized=False)])
    ids = [(token, tokenizer.token_to_id(token)) for token in ("<|user|>", "<think>")]
    template = processors.TemplateProcessing(single="<|user|> $A <think> <|user|>", special_tokens=ids)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return json.loads(tokenizer.to_str())


def tiny():
    return json.loads((TINY_MODEL / "tokenizer.json").read_text())


def with_few_merges_as_strings(description):
    """Leaves most tokens to be reached by ignore_merges alone."""
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"][:40]]
    return description


STYLES = {
    "tiny": tiny,
    "qwen": lambda: train(splits(QWEN_PATTERN), nfc=True),
    "deepseek": lambda: train(splits(*DEEPSEEK_PATTERNS)),
    "smollm": lambda: train([pre_tokenizers.Digits(individual_digits=True)], use_regex=True, every_byte=False),
    "ignore_merges": lambda: with_few_merges_as_strings(train(splits(QWEN_PATTERN), ignore_merges=True)),
    "odd_splits": lambda: train([pre_tokenizers.Digits(), pre_tokenizers.Split(".", "isolated"), *splits("(?=a)|^ ")]),
}


def save(description, folder):
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


# Whisper's has 1,600 added tokens, and a post-processor that adds some on each side.
PUBLISHED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "openai/whisper-tiny"]


@pytest.fixture(scope="module", params=[*STYLES, *PUBLISHED])
def pair(request, tmp_path_factory):
    """A folder, and the reference's reading of it."""
    if request.param in PUBLISHED:
        folder = public_file(request.param, "tokenizer.json").parent
    else:
        folder = save(STYLES[request.param](), tmp_path_factory.mktemp(request.param))
    return folder, Tokenizer.from_file(str(folder / "tokenizer.json"))


def test_encodes_as_the_reference(driver, pair):
    folder, reference = pair
    for index, text in enumerate([*FRAGMENTS, *random_texts(1, 1000), (ROOT / "LICENSE").read_text()]):
        add = index % 2 == 0
        assert driver.encode(folder, text, add) == reference.encode(text, add_special_tokens=add).ids, ascii(text)


def test_finds_every_added_token_as_the_reference(driver, pair):
    folder, reference = pair
    rng = Random(4)
    for token in reference.get_added_tokens_decoder().values():
        before, between, after = rng.choices(FRAGMENTS, k=3)
        text = before + token.content + between + token.content[:-1] + token.content * 2 + after
        assert driver.encode(folder, text) == reference.encode(text, add_special_tokens=False).ids, ascii(text)


def test_decodes_any_ids_as_the_reference_whole_or_streamed(driver, pair):
    folder, reference = pair
    rng, size = Random(2), reference.get_vocab_size()
    pools = [range(256), range(94, 188), range(size), range(size - 8, size + 3)]  # 94 on: the bytes above ASCII
    for _ in range(1000):
        ids, skip = [rng.choice(rng.choice(pools)) for _ in range(rng.randrange(16))], rng.random() < 0.5
        ours = driver.call("decode", folder, ids=ids, skip_special_tokens=skip)
        assert ours["text"] == "".join(ours["pieces"]) == reference.decode(ids, skip_special_tokens=skip), ids


@pytest.mark.parametrize("unit", ["a", " ", "\n", "7", "<", "北", "\u0307\u0323"], ids=ascii)
def test_long_runs_finish(driver, tmp_path, unit):
    """Quadratic work on any of these would take many minutes."""
    description = tiny() | {"normalizer": {"type": "NFC"}}
    text = unit * 300_000
    ids = driver.encode(save(description, tmp_path), text)
    assert Tokenizer.from_str(json.dumps(description)).decode(ids) == normalizers.NFC().normalize_str(text)


def test_a_long_word_merges_as_the_reference(driver, pair):
    folder, reference = pair
    text = "".join(Random(3).choices(["a", "aa", "ab", "the"], k=5000)) + " " * 5000
    assert driver.encode(folder, text) == reference.encode(text, add_special_tokens=False).ids


SPLIT = ("pre_tokenizer", "pretokenizers", 0)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        (("normalizer",), {"type": "NFKC"}, "NFKC"),
        (("model", "type"), "Unigram", "Unigram"),
        (("model", "byte_fallback"), True, "byte_fallback"),
        (("model", "dropout"), 0.1, "dropout"),
        (("model", "merges", 0), ["zz", "qq"], "'zz' and 'qq'"),
        (("model", "vocab"), 3, "malformed"),
        (("added_tokens", 0, "lstrip"), True, "lstrip"),
        (("added_tokens", 0, "id"), -1, "token id -1"),
        (("added_tokens", 0, "id"), 1.5, "token id 1.5 is not an integer"),
        (("added_tokens", 0, "id"), 1e99, "is not an integer"),
        (("pre_tokenizer",), {"type": "Metaspace"}, "Metaspace"),
        (("pre_tokenizer",), None, "ByteLevel"),
        (("pre_tokenizer", "pretokenizers", 1, "add_prefix_space"), True, "add_prefix_space"),
        ((*SPLIT, "behavior"), "Removed", "Removed"),
        ((*SPLIT, "pattern", "Regex"), r"[\p{L}&&[^a]]", "&&"),
        ((*SPLIT, "pattern", "Regex"), r"\h+", r"\h"),
        ((*SPLIT, "pattern", "Regex"), "(", "bad pattern"),
        (("post_processor",), {"type": "RobertaProcessing"}, "RobertaProcessing"),
        (("decoder",), {"type": "WordPiece"}, "WordPiece"),
    ],
)
def test_refuses_by_name(driver, tmp_path, path, value, named):
    parent = description = tiny()
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    with pytest.raises(Refused, match=f"tokenizer.json.*{re.escape(named)}"):
        driver.encode(save(description, tmp_path), "a")


def test_a_message_does_not_print_deeply_nested_json(driver, tmp_path):
    nested = "[" * 200_000 + "]" * 200_000
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {}, "merges": [["a", "b", ' + nested + "]]}}")
    with pytest.raises(Refused, match="the merge of 'a' and 'b'"):
        driver.encode(tmp_path, "a")
