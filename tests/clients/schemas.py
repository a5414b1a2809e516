"""200 JSON Schemas: hard ones written by hand, and the rest from a seeded generator."""

from random import Random
from typing import Any

Schema = dict[str, Any]

COUNT = 200
NAMES = ["z", "a", "m", "id", "type", "two words", "é", 'quo"te', "a/b", "$ref", "properties", "日本", "", "a\\b"]
CONSTANTS = [None, True, False, 0, -7, 2.5, 1e3, "", "red", "a\nb", "😀", "<|im_end|>", [], [1, "x"], {"k": [None]}]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
PATTERNS = [
    r"\w+-\d{3}",
    r"^[A-Z]{2}\d{2,4}$",
    "^(ab|cd)+$",
    "^a|b$",
    r'^["\\/]{1,4}$',
    "^[é-ü]+$",
    r"^\S+ \S+$",
    "^.$",
]

# Each of these has to be refused, by the name of its only keyword.
UNENFORCEABLE: list[Schema] = [
    {"uniqueItems": True},
    {"contains": {"const": 1}},
    {"not": {"type": "null"}},
    {"propertyNames": {"maxLength": 2}},
    {"dependentRequired": {"a": ["b"]}},
    {"unevaluatedProperties": False},
    {"pattern": "^(?!a)"},
    {"pattern": r"(a)\1"},
    {"format": "regex"},
    {"minProperties": 3},
    {"oneOf": [{"type": "string"}, {"maxLength": 3}]},
    {"$ref": "elsewhere.json"},
]


def record(**properties: object) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TERM = {"oneOf": [ref("leaf"), ref("sum")]}
HARD: list[Schema] = [
    {},
    {"type": "object"},
    record(code={"type": "string", "pattern": r"\w+-\d{3}"}),
    record(text={"type": "string", "maxLength": 50000}),
    record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    record(name={"type": "string"}, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 2}),
    {**TERM, "$defs": {"leaf": record(op={"const": "n"}, n=DIGIT), "sum": record(op={"const": "+"}, of=TERM)}},
    {"allOf": [record(a=DIGIT), record(b={"type": "boolean"}), {"properties": {"a": {"minimum": 7}}}]},
    {"allOf": [ref("base")], **record(b=DIGIT), "$defs": {"base": record(a={"enum": ["x", "y"]})}},
    {**ref("n"), "exclusiveMaximum": 3, "$defs": {"n": DIGIT}},
    {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "minProperties": 1, "maxProperties": 1},
    {"type": "object", "properties": {"a": False, "b": True, "c": {"not": {}}}, "required": ["b", "extra"]},
    {"type": "object", "additionalProperties": DIGIT, "propertyNames": {"type": "string"}, "minProperties": 1},
    {"type": "object", "additionalProperties": False, "anyOf": [{}], "patternProperties": {"^x_": DIGIT}},
    {**record(x_a={"minimum": 5}), "patternProperties": {"^x_": DIGIT, "^y_": {"type": "null"}}},
    {"type": "array", "prefixItems": [DIGIT, {"const": "b"}], "items": False, "minItems": 2},
    {"type": "array", "items": DIGIT, "minItems": 12, "maxItems": 12},
    {"type": "number", "exclusiveMinimum": -0.001, "exclusiveMaximum": 0.002},
    {"type": "number", "minimum": -10, "maximum": 10, "multipleOf": 0.01},
    {"type": "integer", "minimum": 1.5, "maximum": 4000.5, "allOf": [{"multipleOf": 6}, {"multipleOf": 10}]},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "string", "minLength": 3, "maxLength": 3, "pattern": "[😀-😏]"},
    {"type": "string", "format": "email", "maxLength": 12},
    {"type": "string", "format": "date", "pattern": "-02-29$"},
    {"type": ["string", "null"], "enum": ["a", None, 1], "nullable": True, "x-note": {"if": 1}},
    {"enum": [f"option {number}" for number in range(1000)]},
    {"const": {"z": [1.5, {"a": "\u0001"}], "a": None}},
]


class Generator:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.definitions: Schema = {}

    def document(self) -> Schema:
        schema = self.object(3)
        return {**schema, "$defs": self.definitions} if self.definitions else schema

    def schema(self, depth: int) -> Schema:
        leaves = [self.string, self.string, self.integer, self.number, self.constant]
        if depth == 0 or self.random.random() < 0.5:
            return self.random.choice(leaves)()
        return self.random.choice([self.object, self.array, self.tuple, self.union, self.tagged, self.ref])(depth - 1)

    def string(self) -> Schema:
        low = self.random.randrange(4)
        options: list[Schema] = [
            {},
            {"minLength": low, "maxLength": low + self.random.randrange(12)},
            {"pattern": self.random.choice(PATTERNS), "maxLength": 16},
            {"format": self.random.choice(FORMATS)},
        ]
        return {"type": self.random.choice(["string", "string", ["string", "null"]]), **self.random.choice(options)}

    def bounds(self, low: float, high: float) -> Schema:
        names = [self.random.choice([name, f"exclusive{name.title()}", None]) for name in ["minimum", "maximum"]]
        return {name: bound for name, bound in zip(names, [low, high], strict=True) if name}

    def integer(self) -> Schema:
        low = self.random.choice([-1000, -37, -1, 0, 1, 99, 123456])
        step = self.random.choice([{}, {}, {"multipleOf": self.random.randrange(2, 9)}])
        return {"type": "integer", **self.bounds(low, low + self.random.choice([10, 101, 9999])), **step}

    def number(self) -> Schema:
        low = self.random.choice([-273.15, -1, -0.5, 0, 0.001, 19.99, 1000])
        return {"type": "number", **self.bounds(low, round(low + self.random.choice([0.25, 1, 360.5]), 3))}

    def constant(self) -> Schema:
        values = self.random.sample(CONSTANTS, self.random.randrange(1, 5))
        options: list[Schema] = [{"enum": values}, {"const": values[0]}, {"type": "boolean"}]
        return self.random.choice(options)

    def object(self, depth: int) -> Schema:
        names = self.random.sample(NAMES, self.random.randrange(1, 4))
        others = self.random.choice([{}, {"additionalProperties": False}, {"additionalProperties": self.integer()}])
        required = [name for name in names if self.random.random() < 0.75]
        return {**record(**{name: self.schema(depth) for name in names}), "required": required, **others}

    def array(self, depth: int) -> Schema:
        low = self.random.randrange(3)
        return {"type": "array", "items": self.schema(depth), "minItems": low, "maxItems": low + 2}

    def tuple(self, depth: int) -> Schema:
        return {"type": "array", "prefixItems": [self.schema(depth), self.schema(depth)], "items": self.constant()}

    def union(self, depth: int) -> Schema:
        return {"anyOf": [self.schema(depth) for _ in range(self.random.randrange(1, 4))]}

    def tagged(self, depth: int) -> Schema:
        return {"oneOf": [record(kind={"const": kind}, value=self.schema(depth)) for kind in ["cat", "car"]]}

    def ref(self, depth: int) -> Schema:
        schema = self.schema(depth)
        name = f"d{len(self.definitions)}"
        self.definitions[name] = schema
        return ref(name)


ENFORCEABLE = HARD + [Generator(seed).document() for seed in range(COUNT - len(HARD) - len(UNENFORCEABLE))]
