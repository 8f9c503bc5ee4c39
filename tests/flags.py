"""A command refuses a flag that is given twice, so a test that changes one of its usual flags has to replace it."""


def replaced(usual, *changes):
    """`usual` without the flags that `changes` gives again, and then `changes`."""
    names = {str(word).partition("=")[0] for word in changes if str(word).startswith("--")}
    kept, is_replaced = [], False
    for word in usual:
        if str(word).startswith("--"):
            is_replaced = str(word).partition("=")[0] in names
        if not is_replaced:
            kept.append(word)
    return [*kept, *changes]
