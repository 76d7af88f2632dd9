"""Shows a `Report`, and decides nothing.

Each command has a `View` that puts its report into words. `terminal`, `json_output`, `junit` and
`page` render any view.
"""
