from module_fixtures import _fresh_start, layout, place  # noqa: F401
