def pytest_collection_modifyitems(items):
    """The one slow test outlasts all the others, so it starts first."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
