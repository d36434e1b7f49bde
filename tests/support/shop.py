"""A tiny shop: "ann" and "bob" bought camping gear, and then "cat" bought kitchenware."""

_PURCHASES = "bob:tent bob:rope bob:stove ann:tent ann:rope cat:pot cat:pan"
RATINGS = [
    dict(zip(("user", "item"), purchase.split(":"), strict=True), rating=1, time=time)
    for time, purchase in enumerate(_PURCHASES.split(), 1)
]
_CATEGORIES = {
    "tent": ["camping"],
    "rope": ["camping"],
    "stove": ["camping", "kitchen"],
    "pot": ["kitchen"],
    "pan": ["kitchen"],
    "lamp": ["new"],
}
ITEMS = [
    {"item": item, "title": item.title(), "categories": categories}
    for item, categories in _CATEGORIES.items()
]


def get_items(answer):
    """Return the item ids of an answer."""
    return [entry.item for entry in answer.items]
