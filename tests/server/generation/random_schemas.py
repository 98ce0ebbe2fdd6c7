"""Seeded JSON schemas that combine keywords as people and their libraries do. Most allow some value."""

from random import Random

PATTERNS = [
    r"^C:\\Users$",
    r"\S",
    r"^[a-z]+$",
    r'^"[^"\n]{0,3}"$',
    r"^\d{2,3}-(ab|c|)$",
    r"(^a|^b)c?$",
    r"^[a-z]+@[a-z]+\.org$",
    r"^(北|京|é)+\t$",
    r"^[^\s<]*\n[\]\\/-]$",
    r"^([a-c]+-)*[x-z]{1,200}$",
    r"\.py$",
]
KEYS = ["a", "b", "title", "description", "type", "é", "a b"]
LITERALS = [1, 2.5, "a", 'say "hi"', "北", None, True, [1], {"x": "y"}]


def _bounds(rng: Random, low: str, high: str, least: float, span: float) -> dict:
    first = rng.randint(0, 3) + least
    return {key: value for key, value in ((low, first), (high, first + span)) if rng.random() < 0.6}


def _string(rng: Random) -> dict:
    rule = rng.choice([{}, {"pattern": rng.choice(PATTERNS)}, {"pattern": rng.choice(PATTERNS)}, {"format": "uri"}])
    return {"type": "string"} | rule | _bounds(rng, "minLength", "maxLength", 0, rng.choice([2, 9, 14, 300]))


def _number(rng: Random) -> dict:
    low, high = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
    schema = {"type": rng.choice(["integer", "number"])}
    schema |= _bounds(rng, low, high, rng.choice([-12, -0.5, 0, 0.25, 98]), rng.choice([2, 7.5, 1000]))
    return schema | ({"multipleOf": 3} if rng.random() < 0.15 else {})


def _array(rng: Random, depth: int) -> dict:
    schema = {"type": "array", "items": value_schema(rng, depth)} | _bounds(rng, "minItems", "maxItems", 0, 1)
    return schema | ({"prefixItems": [value_schema(rng, depth)]} if rng.random() < 0.3 else {})


def object_schema(rng: Random, depth: int) -> dict:
    keys = rng.sample(KEYS, rng.randint(1, 5))
    schema = {"type": "object", "properties": {key: value_schema(rng, depth) for key in keys}}
    schema["required"] = rng.sample(keys, rng.randint(0, len(keys)))
    return schema | rng.choice(
        [
            {},
            {"additionalProperties": False},
            {"additionalProperties": {"type": "boolean"}},
            {"required": [*schema["required"], "unlisted"]},
            {"anyOf": [{"required": [key]} for key in keys[:2]]},
            {"allOf": [{"required": keys[:1]}, {"properties": {"extra": {"const": 7}}, "required": ["extra"]}]},
        ]
    )


def _combined(rng: Random, depth: int) -> dict:
    tagged = [{"properties": {"kind": {"const": n}, "x": value_schema(rng, depth)}, "required": ["kind"]} for n in "ab"]
    return rng.choice(
        [
            {"anyOf": [value_schema(rng, depth), {"type": "null"}]},
            {"type": "object", "oneOf": tagged},
            {"oneOf": [_number(rng), _string(rng)]},
            {"allOf": [_number(rng), {"minimum": -20, "maximum": 2000}]},
            {"$ref": "#/$defs/word", "maxLength": 2},
            {"$ref": "#/$defs/tree"},
            {"type": ["string", "null"], "maxLength": 3},
            {"type": "object", "patternProperties": {"^x_[a-c]$": _number(rng)}, "additionalProperties": False},
            {"type": "object", "propertyNames": {"enum": ["p", "q"]}, "additionalProperties": {"type": "null"}},
        ]
    )


def value_schema(rng: Random, depth: int) -> dict:
    makers = [
        lambda: _string(rng),
        lambda: _string(rng),
        lambda: _number(rng),
        lambda: {"type": rng.choice(["boolean", "null"])},
        lambda: {"enum": rng.sample(LITERALS, 3)},
        lambda: {"type": "string", "enum": [*rng.sample(LITERALS, 3), "b"], "maxLength": 2},
    ]
    if depth > 0:
        makers += [lambda make=make: make(rng, depth - 1) for make in (_array, object_schema, _combined, _combined)]
    return rng.choice(makers)()


def with_definitions(schema: dict) -> dict:
    tree = {"type": "object", "properties": {"child": {"$ref": "#/$defs/tree"}, "n": {"const": 1}}}
    return schema | {"$defs": {"word": {"type": "string", "pattern": "^[a-z]+$"}, "tree": tree}}
