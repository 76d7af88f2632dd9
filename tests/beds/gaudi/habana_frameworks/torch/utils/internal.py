def is_lazy():
    """Lazy mode and its HPU graphs are not imitated."""
    return False
