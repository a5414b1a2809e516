"""JSON Schemas: 200 of which the hard ones are written by hand and the rest generated, and seeded tangles of logic."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

Schema = dict[str, Any]

COUNT = 200
NAMES = ["z", "a", "m", "id", "type", "two words", "é", 'quo"te', "a/b", "$ref", "properties", "日本", "", "a\\b"]
CONSTANTS = [None, True, False, 0, -7, 2.5, 1e3, "", "red", "a\nb", "😀", "<|im_end|>", [], [1, "x"], {"k": [None]}]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri", "regex"]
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

# Each of these has to be refused, by the name of its first keyword.
UNENFORCEABLE: list[Schema] = [
    {"uniqueItems": True, "type": "array", "items": {"type": "boolean"}, "minItems": 3},
    {"contains": {"const": 1}, "minContains": 2},
    {"not": {"uniqueItems": True}},
    {"unevaluatedProperties": False, "anyOf": [{}]},
    {"pattern": "a(?!b)"},
    {"pattern": r"(a)\1"},
    {"minProperties": 3},
    {"oneOf": [{"type": "string"}, {"type": "string"}]},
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
    {"type": "array", "items": DIGIT, "uniqueItems": True, "minItems": 10},
    {
        "type": "array",
        "items": record(a={"type": "boolean"}, b={"enum": [0.5, "x"]}),
        "uniqueItems": True,
        "minItems": 4,
    },
    {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": DIGIT, "minProperties": 1},
    {"allOf": [record(a=DIGIT)], "properties": {"b": DIGIT}, "unevaluatedProperties": False},
    {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)(?=.*b)[ab.]{1,6}$"},
    {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": -2, "maximum": 2}]},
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


class Tangle:
    """Logic over few names and values, so that branches overlap and items collide. Some have no valid value."""

    NAMES = ("a", "b", "c")
    VALUES: tuple[object, ...] = (None, True, 0, 1, 2, 1.5, "", "a", "b", "ab", [], [1], {"a": 1})

    def __init__(self, seed: int) -> None:
        self.random = Random(seed)

    def document(self) -> Schema:
        return {
            **self.random.choice([self.object, self.object, self.array, self.schema])(2),
            "$defs": {"d": self.schema(0)},
        }

    def schema(self, depth: int) -> Schema:
        if depth <= 0:
            return self.leaf()
        kinds = [self.object, self.array, self.logic, self.logic, lambda _: self.leaf(), lambda _: ref("d")]
        return self.random.choice(kinds)(depth)

    def some(self, values: Sequence[Any], most: int) -> list[Any]:
        return self.random.sample(values, self.random.randint(1, most))

    def leaf(self) -> Schema:
        small = self.random.randrange(3)
        bound = self.random.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
        options: list[Schema] = [
            {"type": self.some(["null", "boolean", "integer", "number", "string", "array", "object"], 3)},
            {"enum": self.some(self.VALUES, 5)},
            {"const": self.random.choice(self.VALUES)},
            {"type": "integer", "minimum": small - 1, "maximum": small + 2},
            {"type": self.random.choice(["integer", "number"]), bound: small},
            {"type": "integer", "multipleOf": small + 2},
            {"type": "string", self.random.choice(["minLength", "maxLength"]): small},
            {"type": "string", "pattern": self.random.choice(["^a", "b$", "^[ab]{1,2}$"])},
            {"type": "boolean"},
        ]
        return self.random.choice(options)

    def logic(self, depth: int, branch: Callable[[int], Schema] | None = None) -> Schema:
        a, b, c = ((branch or self.schema)(depth - 1) for _ in range(3))
        options: list[Schema] = [
            {"oneOf": [a, b]},
            {"oneOf": [a, b, c]},
            {"anyOf": [a, b]},
            {"allOf": [a, {"not": b}]},
            {"not": a},
            {"if": a, "then": b},
            {"if": a, "then": b, "else": c},
        ]
        return self.random.choice(options)

    def properties(self, depth: int) -> Schema:
        return {"properties": {name: self.schema(depth - 1) for name in self.some(self.NAMES, 3)}}

    def of_object(self, depth: int) -> Schema:
        name, required = self.random.choice(self.NAMES), {"required": self.some(self.NAMES, 2)}
        options: list[Callable[[], Schema]] = [
            lambda: required,
            lambda: self.properties(depth),
            lambda: {**self.properties(depth), **required},
            lambda: {**self.properties(depth), "additionalProperties": self.random.choice([False, self.leaf()])},
            lambda: {"dependentRequired": {name: required["required"]}},
            lambda: {"dependentSchemas": {name: self.properties(depth)}},
            lambda: {self.random.choice(["minProperties", "maxProperties"]): self.random.randint(1, 2)},
            lambda: {"patternProperties": {"^[ab]": self.leaf(), "^[bc]": self.leaf()}},
            lambda: {"propertyNames": self.random.choice([{"enum": self.some(self.NAMES, 3)}, {"maxLength": 1}])},
        ]
        return self.random.choice(options + [lambda: self.logic(depth, self.of_object)] * 3 * (depth > 0))()

    def object(self, depth: int) -> Schema:
        return {
            "type": "object",
            **self.properties(depth),
            **self.of_object(depth),
            **self.logic(depth, self.of_object),
        }

    def of_array(self, depth: int) -> Schema:
        options: list[Callable[[], Schema]] = [
            lambda: {"items": self.schema(depth - 1)},
            lambda: {"prefixItems": [self.leaf(), self.leaf()]},
            lambda: {"contains": self.leaf()},
            lambda: {self.random.choice(["minItems", "maxItems"]): self.random.randint(1, 3)},
        ]
        return self.random.choice(options + [lambda: self.logic(depth, self.of_array)] * (depth > 0))()

    def array(self, depth: int) -> Schema:
        unique = {"uniqueItems": self.random.random() < 0.8, "minItems": self.random.randrange(4)}
        return {"type": "array", "items": self.schema(depth - 1), **unique, **self.of_array(depth)}


TANGLED = [Tangle(seed).document() for seed in range(150)]
ENFORCEABLE = HARD + [Generator(seed).document() for seed in range(COUNT - len(HARD) - len(UNENFORCEABLE))]
