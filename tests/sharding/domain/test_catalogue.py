"""Partial updates of item metadata."""

from sharding.domain.catalogue import Catalogue, Item


def test_item_change_keeps_unset_fields():
    item = Item("x", title="X", categories=("a",), available=True)
    assert item.apply_change(Item("x")) == item
    assert item.apply_change(Item("x", title="Y")) == Item("x", "Y", ("a",), True)


def test_item_change_applies_empty_and_false_values():
    item = Item("x", title="X", categories=("a",), available=True)
    change = Item("x", title="", categories=(), available=False)
    assert item.apply_change(change) == change


def test_apply_changes_returns_each_modified_item_once():
    catalogue = Catalogue()
    catalogue.apply_changes([Item("x", title="X"), Item("y", title="Y")])
    changes = [Item("x", title="X"), Item("y", available=False), Item("y", categories=("a",))]
    assert catalogue.apply_changes(changes) == [Item("y", "Y", ("a",), False)]


def test_category_index_follows_changes():
    catalogue = Catalogue()
    catalogue.apply_changes([Item("x", categories=("a", "b")), Item("y", categories=("a",))])
    catalogue.apply_changes([Item("x", categories=("b", "c")), Item("y", title="Y")])
    assert catalogue.categories == {"a": {"y"}, "b": {"x"}, "c": {"x"}}


def test_has_categories_is_set_by_empty_categories():
    catalogue = Catalogue()
    catalogue.apply_changes([Item("x", title="X")])
    assert not catalogue.has_categories
    catalogue.apply_changes([Item("x", categories=()), Item("y", title="Y")])
    assert catalogue.has_categories


def test_empty_title_clears_title():
    catalogue = Catalogue()
    catalogue.apply_changes([Item("x", title="X"), Item("y", title="Y"), Item("x", title="")])
    assert catalogue.titles == {"x": None, "y": "Y"}
