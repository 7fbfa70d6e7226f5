"""Telling other packages' objects by the names of their classes, so that those packages need not be imported."""


def class_names(value: object) -> set[str]:
    """The names of the class of `value` and of all its bases."""
    return {cls.__name__ for cls in type(value).__mro__}
