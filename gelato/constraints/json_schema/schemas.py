"""The keywords of JSON Schema that are enforced, and accessors for a schema's parts."""

from typing import Any

type Schema = dict[str, Any]

# The form of the Boolean schema `false` after loading; that of `true` is `{}`.
FALSE_SCHEMA: Schema = {"enum": []}
SCALAR_TYPES = ("string", "number", "integer", "boolean", "null")
ALL_TYPES = (*SCALAR_TYPES, "array", "object")
LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
KEYWORDS_BY_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": LOWER_BOUNDS + UPPER_BOUNDS,
}


def list_types(schema: Schema) -> list[str]:
    """Return the types that the keyword `type` of `schema` allows; "number" implies "integer"."""
    declared = schema.get("type", ALL_TYPES)
    types = [declared] if isinstance(declared, str) else list(declared)
    return list(dict.fromkeys(types + ["integer"] * ("number" in types)))


def get_member_schema(schema: Schema, name: str) -> Schema:
    """Return the subschema for the member `name` of an object."""
    member: Schema = schema.get("properties", {}).get(name, schema.get("additionalProperties", {}))
    return member


def get_item_schema(schema: Schema, index: int) -> Schema:
    """Return the subschema for the item at `index` of an array."""
    prefix_items = schema.get("prefixItems", ())
    item: Schema = prefix_items[index] if index < len(prefix_items) else schema.get("items", {})
    return item
